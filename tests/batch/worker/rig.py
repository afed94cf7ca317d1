"""Runs `p2p batch run` on an input file, and reads what it leaves as its users would."""

import json
import os
import shlex
import sys
import threading

from p2p.batch import progress
from p2p.cli.main import main
from p2p.data.results import parts as stored
from p2p.data.results.layout import Layout
from tests.support import stand_in
from tests.support.ranks import Ranks
from tests.support.serving import eventually

STAND_IN = f"{shlex.join([sys.executable, stand_in.__file__])} --port \\$SERVER_PORT"


def numbered(count):
    return [f"prompt {number}" for number in range(count)]


class Rig(Ranks):
    def __init__(self, folder, server, capfd):
        super().__init__(folder)
        self.server, self._capfd = server, capfd
        self.input, self.out, self.format = folder / "in.jsonl", folder / "out", "jsonl"
        self.log = ""

    def write(self, prompts):
        """Returns the ids."""
        rows = [{"id": f"row-{n}", "prompt": prompt} for n, prompt in enumerate(prompts)]
        self.input.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return sorted(row["id"] for row in rows)

    def words(self, *flags):
        words = ["batch", "run", "-i", self.input, "--model", "m", "--output_dir", self.out]
        words += ["--output-format", self.format]
        if "--server-command" not in flags:
            words += ["--base-url", self.server.base_url]
        return [*map(str, words), *map(str, flags)]

    def batch(self, *flags, code=0):
        """In this process. Returns the log's last line."""
        ended = main(self.words(*flags))
        self.log = self._capfd.readouterr().err
        assert ended == code, self.log
        return self.log.splitlines()[-1]

    def spawn(self, *flags, **options):
        return self.start(*self.words(*flags), script=None, cold=True, **options)

    def when(self, condition, *numbers):
        """Tries `condition` beside a worker that runs in this process, then sends these signals."""

        def send():
            eventually(condition, 30)
            for number in numbers:
                os.kill(os.getpid(), number)

        thread = threading.Thread(target=send)
        thread.start()
        self.callback(thread.join)

    def layout(self, part=0, parts=1):
        return Layout(self.out, self.format, part, parts)

    def progress(self, part=0):
        return progress.read(self.layout(part).progress)

    def metadata(self, *place):
        return json.loads(self.layout(*place).metadata.read_text())

    def results(self, part=0, parts=1):
        return sorted(stored.read(self.out, self.format, part, parts), key=lambda r: r.index)

    def ids(self):
        """Of all parts, with no help from the product's reader."""
        if self.format == "parquet":
            import pyarrow.parquet as pq  # It starts threads, which the isolation must precede.

            return sorted(pq.read_table(self.out)["id"].to_pylist())
        texts = [path.read_text() for path in self.out.glob("*results.jsonl")]
        return sorted(json.loads(line)["custom_id"] for line in "".join(texts).splitlines())
