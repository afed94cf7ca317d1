from p2p.data.results.disk import cannot_write

__all__ = ["cannot_write"]
