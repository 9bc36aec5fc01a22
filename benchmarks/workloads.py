"""Stock models with random weights, and one step of each."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# It returns what is checked, apart from gradients.
Step = Callable[[], torch.Tensor]

_PROMPT, _CACHE = 128, 1024


class Workload(NamedTuple):
    make: Callable[[], Any]
    # From the model, what is called in its place, and whether autocast is allowed.
    step: Callable[[Any, Any, bool], Step]


def llama() -> Any:
    """At the shapes of Llama-3.2-1B."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config).to(torch.bfloat16)


def int8_llama() -> Any:
    from thunderlite.transforms import Int8WeightOnly

    Int8WeightOnly().transform_module(model := llama().eval())
    return model


def gpt2() -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config())
    # Left unset, it is logged, which stops torch.compile's capture.
    model.loss_type = "ForCausalLM"
    return model


def bert() -> Any:
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig()).to(torch.bfloat16).eval()


def vit() -> Any:
    import timm

    return timm.create_model("vit_base_patch16_224").to(torch.bfloat16).eval()


def resnet() -> Any:
    import timm

    return timm.create_model("resnet50").to(memory_format=torch.channels_last)


def t5() -> Any:
    """At the shapes of T5 base."""
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
    return T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))


def swin() -> Any:
    import timm

    return timm.create_model("swin_tiny_patch4_window7_224").to(torch.bfloat16).eval()


def efficientnet() -> Any:
    import timm

    return timm.create_model("efficientnet_b0")


def convnext() -> Any:
    import timm

    return timm.create_model("convnext_tiny")


def whisper() -> Any:
    """At the shapes of Whisper base."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    both = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()}
    return WhisperForConditionalGeneration(WhisperConfig(d_model=512, **both))


def mixtral() -> Any:
    """A small mixture of eight experts, of which each token takes two."""
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8}
    config = MixtralConfig(**sizes, num_attention_heads=16, num_key_value_heads=4)
    return MixtralForCausalLM(config).to(torch.bfloat16)


def qwen() -> Any:
    """At the shapes of Qwen3-0.6B."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    config = Qwen3Config(**sizes, **heads, tie_word_embeddings=True)
    return Qwen3ForCausalLM(config).to(torch.bfloat16).eval()


def _weight(model: Any) -> torch.Tensor:
    return next(model.parameters())


def _tokens(model: Any, *shape: int) -> torch.Tensor:
    return torch.randint(0, model.config.vocab_size, shape, device=_weight(model).device)


def _images(model: Any) -> torch.Tensor:
    pixels = torch.randn(128, 3, 224, 224, device=_weight(model).device)
    return pixels.bfloat16().to(_weight(model).dtype)


def _training(model: Any, autocast: bool, loss_of: Step) -> Step:
    def step() -> torch.Tensor:
        model.zero_grad()
        with torch.autocast(_weight(model).device.type, torch.bfloat16, enabled=autocast):
            loss = loss_of()
        loss.backward()
        return loss.detach()

    return step


def _language_training(shape: tuple[int, int], is_mixed: bool) -> Callable[..., Step]:
    def make(model: Any, run: Any, may_autocast: bool) -> Step:
        ids = _tokens(model, *shape)
        given = {"input_ids": ids, "labels": ids, "use_cache": False}
        return _training(model, is_mixed and may_autocast, lambda: run(**given).loss)

    return make


def _image_training(model: Any, run: Any, may_autocast: bool) -> Step:
    images = _images(model)
    if not _weight(model).is_contiguous():
        images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(0, 1000, images.shape[:1], device=images.device)
    return _training(
        model, may_autocast, lambda: torch.nn.functional.cross_entropy(run(images), labels)
    )


def _speech_training(model: Any, run: Any, may_autocast: bool) -> Step:
    sound = torch.randn(16, 80, 3000, device=_weight(model).device)
    given = {"input_features": sound, "labels": _tokens(model, 16, 128), "use_cache": False}
    return _training(model, may_autocast, lambda: run(**given).loss)


@torch.no_grad()
def _decoding(model: Any, run: Any, may_autocast: bool) -> Step:
    from transformers import StaticCache

    cache = StaticCache(model.config, max_cache_len=_CACHE)
    model(input_ids=_tokens(model, 1, _PROMPT), past_key_values=cache)
    token, steps = _tokens(model, 1, 1), itertools.count(1)

    @torch.no_grad()
    def step() -> torch.Tensor:
        if next(steps) % (_CACHE - _PROMPT) == 0:
            for layer in cache.layers:
                layer.cumulative_length.fill_(_PROMPT)
        return run(input_ids=token, past_key_values=cache).logits

    return step


def _prefilling(model: Any, run: Any, may_autocast: bool) -> Step:
    ids = _tokens(model, 2, 2048)
    return torch.no_grad()(lambda: run(input_ids=ids, use_cache=False).logits)


def _encoding(model: Any, run: Any, may_autocast: bool) -> Step:
    ids = _tokens(model, 1, 128)
    mask = (torch.arange(128, device=ids.device) < 100).long()[None]
    return torch.no_grad()(lambda: run(input_ids=ids, attention_mask=mask).last_hidden_state)


def _classifying(model: Any, run: Any, may_autocast: bool) -> Step:
    images = _images(model)
    return torch.no_grad()(lambda: run(images))


HEADLINE = {
    "llama_train": Workload(llama, _language_training((2, 2048), is_mixed=False)),
    "llama_decode": Workload(lambda: llama().eval(), _decoding),
    "gpt2_train": Workload(gpt2, _language_training((8, 1024), is_mixed=True)),
    "bert_infer": Workload(bert, _encoding),
    "vit_infer": Workload(vit, _classifying),
    "resnet_train": Workload(resnet, _image_training),
}
# Other work and other kinds of architecture, which keep the rewrites from fitting only those above.
OTHERS = {
    "llama_forward": Workload(lambda: llama().eval(), _prefilling),
    "llama_int8_decode": Workload(int8_llama, _decoding),
    "t5_train": Workload(t5, _language_training((8, 256), is_mixed=True)),
    "swin_infer": Workload(swin, _classifying),
    "efficientnet_train": Workload(efficientnet, _image_training),
    "convnext_train": Workload(convnext, _image_training),
    "whisper_train": Workload(whisper, _speech_training),
    "mixtral_train": Workload(mixtral, _language_training((4, 1024), is_mixed=False)),
    "qwen_decode": Workload(qwen, _decoding),
}
WORKLOADS = HEADLINE | OTHERS
