import json

import pyarrow as pa
import pyarrow.parquet as pq

EMBED = ("--api-type", "embedding")


def test_a_column_is_embedded_and_stored_as_numbers(either):
    either.input.write_text(
        '{"input": "abc", "seed": 1}\n{"input": [5, 6]}\n{"input": ["a", "bc"]}'
    )
    values = '{"dimensions": 2, "encoding_format": "base64"}'
    either.batch(*EMBED, "--request-values", values)
    assert {"model": "m", "input": "abc", "dimensions": 2} in either.server.seen
    vectors = [[item["embedding"] for item in each.response["data"]] for each in either.results()]
    assert vectors == [[[3, 3.25]], [[2, 2.25]], [[1, 1.25], [2, 2.25]]]
    assert either.metadata()["tokens"]["prompt"] == 5
    if either.format == "parquet":
        table = pq.read_table(either.out)
        kind = table.schema.field("response").type["data"].type.value_type["embedding"].type
        assert kind.value_type == pa.float32() and table["extra"].null_count == 3


def test_a_batch_file_may_mix_embeddings_with_chats_and_each_gets_its_own_defaults(rig):
    lines = [
        {"custom_id": "e", "url": "/v1/embeddings", "body": {"model": "x", "input": "a"}},
        {"custom_id": "c", "prompt": "b"},
        {"custom_id": "bad", "url": "/v1/embeddings", "body": {"input": "a", "top_p": 1}},
    ]
    rig.input.write_text("\n".join(map(json.dumps, lines)))
    rig.batch("--max-tokens", 5, "--request-values", '{"dimensions": 3}', "--max-connections", 1)
    assert rig.server.seen == [
        {"model": "m", "input": "a", "dimensions": 3},
        {"model": "m", "prompt": "b", "max_tokens": 5},
    ]
    assert 'line 3: "top_p" means nothing for an embedding' in rig.results()[2].error["message"]


def test_a_response_with_no_vector_is_its_rows_failure(rig):
    bodies = ['{"data": []}', '{"data": [{"embedding": [NaN]}]}', '{"data": [{"embedding": "AA"}]}']
    rig.write(["good", *(f"[body]{body}" for body in bodies)])
    rig.batch(*EMBED, "--max-retries", 0)
    assert [each.error and each.error["code"] for each in rig.results()] == [
        *(None, *["bad_response"] * 3)
    ]


def test_defaults_for_generation_are_refused_at_once(rig):
    rig.write(["a"])
    assert '"temperature" means nothing' in rig.batch(*EMBED, "--temperature", 0, code=1)
    assert "is for chats" in rig.batch(*EMBED, "--system", "Be brief.", code=1)
    assert not rig.server.seen
