"""How the tests' JAX programs are compiled and cached."""

import jax

# JAX's caches are keyed by this. What is traced or compiled `with mode(value)` is never used under another
# value, so a test that changes how programs are made need not clear them.
mode = jax.make_user_context(default_value=None)
EMULATED = "emulated"  # programs for the CPU take the GPU's path
