"""Runs a pool as its users do: a leader and members, each with a state and a cache of its own."""

import itertools
import json
import re
import threading

from tests.support.ranks import Ranks
from tests.support.serving import Server, eventually

PROMPTS = ("The sky is", "Once upon a time there was", "1 2 3 4")
TOKENS = 48


def room(layers):
    """The --memory in which so many of the tiny Llama's layers fit, in float32, and no more."""
    return (0.89 * layers + 0.35 + 0.25 * (layers == 6)) * 1e6 / 2**30


class Pool(Ranks):
    def __init__(self, folder):
        super().__init__(folder)
        self.invitation = folder / "invitation"
        self.members = {}

    def machine(self, name):
        home = self.folder / name
        return {"XDG_STATE_HOME": home / "state", "CACHE_DIR": home / "cache", "P2P_NAME": name}

    def p2p(self, name, *words, env=None, script=None, **options):
        return self.start(*words, env=self.machine(name) | (env or {}), script=script, **options)

    def lead(self, model, *flags, command="serve", memory=0, env=None, **options):
        """Any member may hold any layers, unless `flags` has --no-share-text."""
        words = [command, "--model", model, "--dtype", "float32", "--memory", memory]
        words += ["--share-text", *flags]
        words += ["--invite-file", self.invitation, *["--port", 0] * (command == "serve")]
        self.leader = self.p2p("lead", *words, env={"IROH_RELAY": "off"} | (env or {}), **options)
        self.leader.wait_for("p2p join")
        return self.leader

    def join(self, name, memory, *flags, **options):
        flags = ["--invite-file", self.invitation, "--memory", memory, *flags]
        self.members[name] = self.p2p(name, "join", *flags, **options)
        return self.members[name]

    def join_as_spare(self, name, memory, slower=300):
        """It gets layers only when no quicker member can hold them."""
        return self.join(name, memory, env={"SLOWER": slower}, script="tests/support/modest.py")

    def command(self, *words):
        return self.p2p("lead", "pool", *words)

    def status(self):
        path = self.folder / "lead/state/p2p-vllm/pools/default/status.json"
        return json.loads(path.read_bytes()) if path.exists() else {"members": [], "state": None}

    def member(self, name):
        return next((each for each in self.status()["members"] if each["name"] == name), {})

    def cut(self):
        """Each stage's member and layer count, once the ring runs."""
        status = self.status()
        held = {m["name"]: sum(b - a + 1 for a, b in m["layers"]) for m in status["members"]}
        return {name: count for name, count in held.items() if count and status["state"] == "ready"}

    def wait_for_stages(self, *names):
        self.leader.wait_until(lambda: self.cut().keys() == set(names))
        return self.cut()

    def url(self):
        return re.search(r"showing the pool at (\S+)/ring", self.leader.log)[1]

    def server(self):
        return Server(self.leader)


class Traffic:
    """Keeps a stream open all the time. Each must give the expected tokens."""

    def __init__(self, server, expected):
        self._server, self._expected = server, expected
        self.answers, self._is_over = [], False
        self._thread = threading.Thread(target=self._ask, daemon=True)

    def _ask(self):
        for prompt in itertools.cycle(PROMPTS):
            if self._is_over:
                return
            stream = self._server.stream(prompt, TOKENS).wait()
            # A request that finds no ring is turned away before it begins.
            if getattr(stream.error, "status_code", None) != 503:
                self.answers.append((prompt, stream.error or stream.token_ids))

    def goes_on(self):
        count = len(self.answers)
        eventually(lambda: len(self.answers) > count + 1)

    def __enter__(self):
        self._thread.start()
        self.goes_on()
        return self

    def __exit__(self, failed, *_):
        if not failed:
            self.goes_on()
        self._is_over = True
        if not failed:
            self._thread.join()
            assert [(p, got) for p, got in self.answers if got != self._expected[p]] == []
