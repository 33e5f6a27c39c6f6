"""Running a tournament: its entrants, its progress and its reports."""
