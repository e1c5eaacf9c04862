"""All that a host without Python needs to train a model. `docs/bundle.md` has the format."""
