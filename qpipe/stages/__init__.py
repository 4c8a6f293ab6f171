"""The built-in stages.

Every run imports each module here that uses `@stage`. These import their algorithms only inside functions, so that a
cached run never loads torch.
"""
