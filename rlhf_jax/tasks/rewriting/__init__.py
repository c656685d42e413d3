"""Question rewriting for conversational QA (Ishii et al. 2022), rewarded by a frozen extractive reader.

`turns` parses the data, `reader` answers questions, `metrics` scores answers, and `rewriter` is the task.
"""
