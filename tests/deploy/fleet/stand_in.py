"""`p2p serve` with no model. It imports next to nothing, so that it starts at once.

Files in the folder that STAND_IN names steer it. It notes what it does in `seen` there.

    crash, crash-NAME    it prints an error and exits as it starts
    loading              /health answers 503 until the file is gone
    broken-NAME          the same later on, and no token comes meanwhile
    kv                   holds the share of the KV cache in use
    deaf                 it ignores SIGTERM, and has a child

A prompt that starts with one of these words asks for more:

    before GATE          the first token waits for a file called GATE
    after GATE           the second does
    linger               the stream stays open after its last event
    poison               the replica dies
    busy NAME            that replica answers with a 503, as one whose ring has just broken
    mending GATE         a 503 that says when to ask again, until there is a file called GATE
    fail NAME            that replica answers with a 500
"""

import argparse
import json
import os
import select
import signal
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))
from p2p.serve import proof
from p2p.serve.gate import Gate

if sys.argv[1] == "srun":
    os.execv(sys.executable, [sys.executable, "-m", "p2p", *sys.argv[1:]])

parser = argparse.ArgumentParser()
for flag in ("--model", "--host", "--port", "--url-file"):
    parser.add_argument(flag)
args, _ = parser.parse_known_args()
FOLDER, NAME = Path(os.environ["STAND_IN"]), Path(args.url_file).parent.name
KEY = os.environ.get("VLLM_API_KEY")
GATE = Gate(keys=[KEY] if KEY else [], identity=proof.identity(Path(args.url_file).parent))


def has(name):
    return (FOLDER / name).exists()


def note(what, **more):
    with (FOLDER / "seen").open("a") as file:
        file.write(json.dumps({"what": what, "replica": NAME} | more) + "\n")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, code, value, retry_after=None):
        body = json.dumps(value).encode()
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.end_headers()
        self.wfile.write(body)

    def chunk(self, text):
        self.wfile.write(f"{len(text.encode()):x}\r\n{text}\r\n".encode())

    def is_stranger(self):
        address = self.connection.getsockname()
        if answer := GATE.answer(self.command, self.path, self.headers, address):
            self.send_response(answer.status)
            for name, value in (answer.headers | {"Content-Length": len(answer.body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.body)
        return answer

    def do_GET(self):
        if self.is_stranger():
            return
        if self.path == "/health":
            if has(f"broken-{NAME}"):
                return self.reply(503, {"status": "broken", "reason": "rank 1 is gone."})
            return self.reply(503 if has("loading") else 200, {})
        if self.path == "/v1/models":
            return self.reply(200, {"data": [{"id": args.model, "max_model_len": 512}]})
        used = round(100 * float((has("kv") and (FOLDER / "kv").read_text()) or 0))
        stage = {"rank": 0, "first_layer": 0, "last_layer": 0}
        stage |= {"kv_used_bytes": used, "kv_bytes": 100}
        ring = {"model": "", "at_s": 0, "state": "ready", "reason": "", "hops": []}
        self.reply(200, ring | {"stages": [stage]})

    def wait(self, gate):
        while (gate and not has(gate)) or has(f"broken-{NAME}"):
            if select.select([self.connection], [], [], 0.02)[0]:
                note("hung up")
                raise ConnectionError

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.is_stranger():
            return
        prompt = asked.get("prompt") or asked["messages"][-1]["content"]
        word, _, rest = prompt.partition(" ")
        error = {"error": {"message": "the engine is dead", "code": 500}}
        fails = word == "fail" and rest in (NAME, "everywhere")

        def choice(text):
            said = {"text": text, "message": {"role": "assistant", "content": text}}
            return {"choices": [{"index": 0, "finish_reason": "stop", "token_ids": [1]} | said]}

        if word == "busy" and rest in (NAME, "everywhere"):
            return self.reply(503, {"error": {"message": "the ring is broken", "code": 503}})
        if word == "mending" and not has(rest):
            return self.reply(503, {"error": {"message": "the ring is broken", "code": 503}}, 0.1)
        if asked.get("stream"):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            self.chunk(": keep-alive\n\n")
        note("asked", prompt=prompt)
        if word == "poison":
            os._exit(3)
        self.wait(word == "before" and rest)
        if not asked.get("stream"):
            return self.reply(*((500, error) if fails else (200, choice(f"{NAME} says hi"))))
        second = f"data: {json.dumps(choice(' says hi'))}\n\n"
        self.chunk(f"data: {json.dumps(error if fails else choice(NAME))}\n\n{second[:20]}")
        self.wait(word == "after" and rest)
        self.chunk(f"{second[20:]}data: [DONE]\n\n")
        self.wait(word == "linger" and "never")
        self.chunk("")


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def server_bind(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)  # without looking up a name

    def handle_error(self, *_):
        if not isinstance(sys.exception(), ConnectionError):
            raise


if "--rendezvous" in " ".join(sys.argv) and os.environ["SLURM_PROCID"] != "0":
    signal.pause()
if has("crash") or has(f"crash-{NAME}"):
    sys.exit("[rank 0] error: the model does not fit \x1b[31m.")
child = None
if has("deaf"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"], start_new_session=True).pid
server = Server((args.host, int(args.port)), Handler)
url = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
shown = ("CUDA_VISIBLE_DEVICES", "SLURMD_NODENAME", "SLURM_JOB_ID", "HF_TOKEN", "EXTRA")
note(
    "started",
    pid=os.getpid(),
    child=child,
    url=url,
    flags=sys.argv[1:],
    cores=sorted(os.sched_getaffinity(0)),
    env={name: os.environ.get(name) for name in shown},
)
Path(args.url_file).with_name("draft").write_text(url)
Path(args.url_file).with_name("draft").replace(args.url_file)
server.serve_forever()
