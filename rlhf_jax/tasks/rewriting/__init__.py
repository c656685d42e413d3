"""Question rewriting for conversational QA (Ishii et al. 2022), rewarded by a frozen extractive reader.

`turns` parses the data, `rewriter` builds the prompts, `reader` gives rewards, and `validation` evaluates.
"""
