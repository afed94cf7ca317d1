"""A client's view of a running `p2p serve`."""

import re
import threading
import time

import httpx2
import openai

from tests.support.ranks import PATIENCE_S


def eventually(condition, within_s=PATIENCE_S):
    deadline = time.monotonic() + within_s
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return outcome


class Server:
    def __init__(self, leader, key=None):
        """Waits until rank 0, `leader`, is serving."""
        leader.wait_for("serving on")
        self.url = re.findall(r"serving on (\S+)/v1", leader.log)[-1]
        self.key = key
        self.options = {"base_url": f"{self.url}/v1", "api_key": key or "none", "max_retries": 0}
        self.client = openai.OpenAI(**self.options)
        self.model = self.client.models.list().data[0].id

    def request(self, method, path, **options):
        options.setdefault("headers", {"Authorization": f"Bearer {self.key}"})
        return httpx2.request(method, self.url + path, trust_env=False, timeout=60, **options)

    def health(self):
        return self.request("GET", "/health", headers={})

    def status(self):
        return self.request("GET", "/ring/status").json()

    def stream(self, prompt, tokens, **options):
        return Stream(self, prompt, tokens, options)


class Stream:
    """A completion that another thread reads as it comes. It is greedy unless told otherwise."""

    def __init__(self, server, prompt, tokens, options):
        self.token_ids, self.text, self.error = [], "", None
        extra = {"ignore_eos": True, "return_token_ids": True} | options.pop("extra_body", {})
        request = {"model": server.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        request |= options | {"stream": True, "extra_body": extra}
        self._thread = threading.Thread(target=self._read, args=(server, request), daemon=True)
        self._thread.start()

    def _read(self, server, request):
        try:
            for chunk in server.client.completions.create(**request):
                self.token_ids += chunk.choices[0].token_ids or []
                self.text += chunk.choices[0].text
        except Exception as error:
            self.error = error

    @property
    def is_open(self):
        return self._thread.is_alive()

    def wait(self):
        self._thread.join(PATIENCE_S)
        assert not self.is_open
        return self

    def whole(self):
        assert self.wait().error is None
        return self.token_ids
