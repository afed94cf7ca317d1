from p2p.data.results.layout import Layout

__all__ = ["Layout"]
