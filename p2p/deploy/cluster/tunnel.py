"""How to reach a server on a compute node from one's own machine."""

import socket
from collections.abc import Mapping


def directions(
    job: Mapping[str, str], scheme: str, port: int, place: str | None, has_key: bool
) -> str:
    """`job` holds SLURM's variables. `place` is HOST:PORT, or None for the node's loopback."""
    node = job.get("SLURMD_NODENAME") or socket.gethostname()
    user = f"{job['SLURM_JOB_USER']}@" if "SLURM_JOB_USER" in job else ""
    login = user + job.get("SLURM_SUBMIT_HOST", "LOGIN_NODE")
    way = f"{place} {login}" if place else f"localhost:{port} -J {login} {user}{node}"
    key = ' -H "Authorization: Bearer $VLLM_API_KEY"' if has_key else ""
    return (
        f"the server is healthy on node {node}. From your own machine:\n"
        f"  ssh -N -L {port}:{way}\n"
        f"  curl {scheme}://localhost:{port}/v1/completions{key} "
        """-H 'Content-Type: application/json' -d '{"prompt": "The sky is", "max_tokens": 16}'"""
    )
