"""Running a model in the notebook's Python, on behalf of Triton's stub, which needs numpy 1.x.

`placement` decides which models are relayed. The stub then runs `proxy` in the model's place. Its worker runs `host`,
which gives the model `stand_ins` for Triton's objects, so that any copy of the kit works as it is. `messages` has what
passes between the two. `old_numpy` is for the models that stay in the stub.

All of this must import quickly, and with nothing installed but numpy.
"""
