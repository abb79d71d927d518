"""The pretrained models that the tests use. Run this module as a script to download them."""

from kgc_ray.nn.pretrained import fetch_pretrained

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5_SMALL = "google-t5/t5-small"
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"

if __name__ == "__main__":
    for name in (TINY_BERT, SMOL_LM, T5_SMALL, MINI_LM):
        fetch_pretrained(name)
