"""How to run and check each kind of routine: a function or module, an optimizer, a sampler."""
