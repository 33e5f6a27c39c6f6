"""The program that trains one run of `--seeds`. It is given `train`'s keywords, and a file."""

import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from marl.errors import ArenaError, InputError
from marl.system.processes import die_with_parent
from marl_arena import console
from marl_arena.training.train import train


def main() -> int:
    """Writes the result, or the error's text, to the file. Exits as the `marl` command does."""
    keywords, file = json.loads(sys.argv[1]), Path(sys.argv[2])
    die_with_parent()
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        file.write_text(json.dumps(train(**keywords), default=asdict))
    except (ArenaError, OSError) as error:
        file.write_text(json.dumps(str(error)))
        if keywords["progress"]:  # The others may go on for hours.
            console.say("failed: " + str(error).partition("\n")[0])
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
