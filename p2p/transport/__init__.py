"""How stages find each other and exchange frames, over iroh."""
