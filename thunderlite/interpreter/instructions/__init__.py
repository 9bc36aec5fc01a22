"""The instruction set, by family. `decode` maps each Python's opcodes onto it.

An instruction is a function of (interpreter, frame, argument). It returns None to go on, a `Frame`
to call, an exception to raise, `RETURN` or `YIELD`. MISSING plays the part of CPython's NULL.
"""
