import gc
import logging
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.


def pytest_collection_finish():
    gc.set_threshold(200_000)


@pytest.fixture(autouse=True)
def _apart(tmp_path_factory, monkeypatch):
    """No test sees another's compiled functions or random state, or the user's cache."""
    monkeypatch.setenv("FXGRAFT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "fxgraft-cache"))
    torch.compiler.reset()
    torch.manual_seed(0)
    gc.collect()
    gc.freeze()  # No collection walks again the millions of objects that imports and earlier tests have left.


@pytest.fixture
def warned():
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("fxgraft").addHandler(handler)
    yield messages
    logging.getLogger("fxgraft").removeHandler(handler)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=72,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    folder = tmp_path_factory.mktemp("tiny_llama")
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(each): each for each in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="\0").save_pretrained(folder)
    return folder
