"""Takes the place of `p2p.cli.bench.driver`, and times llama.cpp on a Llama model.

The weights are in float16, or in the quantization that its argument names.
Its own benchmark feeds random tokens and samples nothing, so the file has no tokenizer.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import gguf
import msgspec
from safetensors.torch import load_file
from tokenizers import Tokenizer

from benchmarks import others
from p2p.cli.bench.driver import Assignment, Done, Order, Ready
from p2p.cli.bench.runs import Run


def convert(model: Path, file: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(model / "model.safetensors").items():
        values = tensor.half() if tensor.ndim > 1 else tensor.float()
        writer.add_tensor(names.get_name(name, (".weight",)) or name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(file: Path, tokenizer: Tokenizer, order: Order, threads: int) -> Run:
    requests, tokens = order.workload.requests, order.workload.tokens
    prompt = round(sum(map(len, tokenizer.encode_batch(order.workload.texts()))) / requests)
    # The prompt's last pass gives the first token.
    flags = {"-npp": prompt, "-ntg": tokens - 1, "-npl": requests, "-t": threads, "-tb": threads}
    flags["-c"] = requests * max(prompt + tokens, 256)
    printed = others.run(
        *(others.llama_cpp_program(), "-m", file, "--output-format", "jsonl"),
        *(str(word) for pair in flags.items() for word in pair),
    )
    [times] = (json.loads(line) for line in printed.splitlines() if line.startswith(b"{"))
    token_s = times["t_tg"] / (tokens - 1)
    return Run(
        requests=requests,
        prompt_tokens=requests * prompt,
        tokens=requests * tokens,
        trips=requests * tokens,
        elapsed_s=times["t"],
        first_token_s=times["t_pp"],
        token_s=token_s,
        token_p99_s=token_s,
        cpu_s=times["t"] * threads,
    )


def main() -> None:
    assignment = msgspec.json.decode(sys.stdin.readline(), type=Assignment)
    os.sched_setaffinity(0, assignment.cores)
    model = Path(assignment.settings["model"])
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    with tempfile.TemporaryDirectory() as folder:
        convert(model, file := Path(folder, "model.gguf"))
        for kind in sys.argv[1:]:
            plain, file = file, file.with_stem(kind)
            others.run(others.LLAMA_CPP / "bin/llama-quantize", plain, file, kind)
            plain.unlink()
        print(msgspec.json.encode(Ready(())).decode(), flush=True)
        for line in sys.stdin:
            order = msgspec.json.decode(line, type=Order)
            run = measure(file, tokenizer, order, len(assignment.cores))
            print(msgspec.json.encode(Done(run)).decode(), flush=True)


if __name__ == "__main__":
    main()
