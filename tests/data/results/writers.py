from p2p.data.results import writer
from p2p.data.results.origin import Origin

ORIGIN = Origin({"model's weights": "0" * 16}, {"--temperature": "0"})


def ResultWriter(requests, path, origin=ORIGIN, **options):
    return writer.ResultWriter(requests, path, lambda _: origin, **options)
