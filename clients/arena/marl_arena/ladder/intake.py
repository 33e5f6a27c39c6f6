"""Takes submissions in: keeps them, counts each person's uploads, and queues their trials."""

import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self

from marl.errors import LimitError
from marl.system.processes import cores
from marl_arena import console
from marl_arena.agents import submissions
from marl_arena.ladder.folder import LadderFolder, Upload, in_play
from marl_arena.ladder.runner import LadderRunner
from marl_arena.ladder.trial import Trials, TrialStoppedError

_DAY_SECONDS = 24 * 3600


class Intake:
    """Each change is on the disk before anyone is told of it. Any thread may call it."""

    def __init__(
        self, folder: LadderFolder, trials: Trials, runner: LadderRunner, per_day: int
    ) -> None:
        self._folder, self._trials, self._runner = folder, trials, runner
        self.per_day = per_day
        self._uploads, self._lock = folder.uploads(), threading.Lock()
        self._pending = [each for each in self._uploads if each.accepted is None]
        self.playing: dict[str, Upload] = {}
        """By participant."""
        for scratch in folder.code.glob(".*"):  # Of uploads that were being received or unpacked.
            shutil.rmtree(scratch, ignore_errors=True)
        # At least two, so that one slow bot does not hold up a class.
        self._queue = ThreadPoolExecutor(max(2, cores()), "marl-trial")

    def __enter__(self) -> Self:
        """Goes on with what the last process left undone."""
        with self._lock:
            self.playing = in_play(self._uploads, self._runner.entrants())
            self._runner.enter([each.message() for each in self.playing.values()])
        for upload in self._pending:
            self._queue.submit(self._judge, upload)
        return self

    def __exit__(self, *_: object) -> None:
        self._trials.stop()
        self._queue.shutdown(cancel_futures=True)

    def of(self, participant: str) -> list[Upload]:
        return [each for each in self._uploads if each.participant == participant]

    def uploads_left(self, participant: str) -> int:
        return max(0, self.per_day - len(self._ages(participant)))

    def check(self, participant: str, size: int) -> None:
        """Raises LimitError if an upload of this many bytes would be refused unread."""
        if not self.per_day:
            raise LimitError("the host has closed this ladder to uploads")
        if size > submissions.MOST_BYTES:
            raise LimitError(f"it is larger than {submissions.MOST_BYTES >> 20} MiB")
        if any(each.accepted is None for each in self.of(participant)):
            raise LimitError("your last submission is still on trial. Wait for its verdict.")
        if not self.uploads_left(participant):
            minutes = int((_DAY_SECONDS - self._ages(participant)[-self.per_day]) // 60) + 1
            raise LimitError(
                f"you have had all {self.per_day} of your uploads in 24 hours. "
                f"The next is possible in {minutes // 60} h {minutes % 60} min."
            )

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """For an upload as it arrives. It is on the ladder's disk, since /tmp may be memory."""
        return tempfile.TemporaryDirectory(prefix=".", dir=self._folder.code)

    def add(self, participant: str, file: Path) -> Upload:
        """Queue its trial. Files that are in play already are no new submission."""
        sha256 = submissions.unpack(file, self._folder.code).sha256
        with self._lock:
            if (current := self.playing.get(participant)) and current.sha256 == sha256:
                return current
            number = len(self.of(participant)) + 1
            upload = Upload(participant, number, file.name, sha256, time.time())
            self._folder.write_uploads(uploads := [*self._uploads, upload])
            self._uploads = uploads
        self._queue.submit(self._judge, upload)
        return upload

    def _ages(self, participant: str) -> list[float]:
        """Of the uploads that count against the limit, oldest first."""
        ages = (time.time() - each.time for each in self.of(participant))
        return [age for age in ages if age < _DAY_SECONDS]

    def _judge(self, upload: Upload) -> None:
        try:
            reason = self._trials.play(upload)
            judged = replace(upload, accepted=not reason, reason=reason)
            with self._lock:
                uploads = [judged if each is upload else each for each in self._uploads]
                self._folder.write_uploads(uploads)
                if judged.accepted:
                    self._runner.enter([judged.message()])
                    self.playing[judged.participant] = judged
                self._uploads = uploads
        except TrialStoppedError:
            return
        except Exception as error:  # No bot's fault, so the trial is held again at the next start.
            self._runner.fail(error)
            return
        console.say(f"{upload.entrant} is {'refused' if reason else 'accepted'}")
