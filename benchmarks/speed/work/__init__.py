"""What is measured. Each public function here runs in a process of its own and gives a number."""
