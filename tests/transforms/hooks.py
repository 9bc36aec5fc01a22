"""Transforms that are made of one function."""

import thunderlite


class Before(thunderlite.Transform):
    """Applies `edit(computation, *args, **kwargs)` to the trace as captured."""

    def __init__(self, edit, *args, **kwargs):
        self.edit = lambda trace: edit(trace, *args, **kwargs)

    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
        return prologue, self.edit(computation), epilogue


class After(thunderlite.Transform):
    def __init__(self, edit, *args, **kwargs):
        self.edit = lambda trace: edit(trace, *args, **kwargs)

    def transform_trace_post_optimization(self, computation, **kwargs):
        return self.edit(computation)


class OnAll(thunderlite.Transform):
    def __init__(self, edit):
        self.edit = edit

    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
        return self.edit(prologue, computation, epilogue)


class OnModule(thunderlite.Transform):
    def __init__(self, edit):
        self.edit = edit

    def transform_module(self, model):
        self.edit(model)
