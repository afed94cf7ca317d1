"""How a batch is going: as figures, as text and as a picture."""
