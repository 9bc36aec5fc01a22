"""Tiny stock models with random weights. Each maker returns the model and a maker of its inputs."""

import timm
import torch
import transformers as hf
from torch import nn

MAKERS = {}
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = {**SMALL, "vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2}
SEQ2SEQ = {
    **{"vocab_size": 96, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1},
    **{"encoder_attention_heads": 4, "decoder_attention_heads": 4},
    **{"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_start_token_id": 1},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}


def ids(length=10):
    return torch.randint(3, 96, (2, length))


def text():
    return {"input_ids": ids()}


def padded():
    mask = torch.ones(2, 10, dtype=torch.long)
    mask[1, torch.randint(4, 9, ()) :] = 0
    return {"input_ids": ids(), "attention_mask": mask}


def pair():
    return {**padded(), "decoder_input_ids": ids(6)}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def speech():
    return {"input_features": torch.randn(2, 8, 24), "decoder_input_ids": ids(6)}


def stock(name, inputs, **config):
    def make():
        cls = getattr(hf, name)
        return cls(cls.config_class(**config)), inputs

    MAKERS[name] = make


def vision(name, size=32, **config):
    def inputs():
        return {"x": torch.randn(2, 3, size, size)}

    MAKERS[name] = lambda: (timm.create_model(name, num_classes=5, **config), inputs)


def lora_llama():
    import peft

    model, inputs = MAKERS["LlamaForCausalLM"]()
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config), inputs


def transformer():
    def inputs():
        padding = torch.arange(7) >= torch.tensor([[7], [4]])
        causal = nn.Transformer.generate_square_subsequent_mask(5)
        tensors = {"src": torch.randn(2, 7, 16), "tgt": torch.randn(2, 5, 16)}
        return {**tensors, "tgt_mask": causal, "src_key_padding_mask": padding}

    return nn.Transformer(16, 2, 1, 1, 32, batch_first=True), inputs


def recurrent(cls):
    return lambda: (cls(6, 8, 2, bidirectional=True), lambda: {"input": torch.randn(4, 2, 6)})


stock("LlamaForCausalLM", text, **DECODER)
stock("GPT2LMHeadModel", text, **{k: v for k, v in TEXT.items() if k != "intermediate_size"})
stock("Qwen3ForCausalLM", padded, **DECODER, head_dim=8)
stock("MixtralForCausalLM", text, **DECODER, num_local_experts=4)
stock("BertForMaskedLM", padded, **TEXT)
stock(
    "T5ForConditionalGeneration",
    pair,
    vocab_size=96,
    d_model=32,
    d_kv=8,
    d_ff=48,
    num_layers=1,
    num_heads=4,
)
stock("WhisperForConditionalGeneration", speech, **SEQ2SEQ, num_mel_bins=8, max_source_positions=12)
stock("ViTModel", pixels, **SMALL, image_size=32, patch_size=8)
vision("resnet18")
MAKERS.update(
    {"lora_llama": lora_llama, "nn.Transformer": transformer, "nn.LSTM": recurrent(nn.LSTM)}
)
CORE = list(MAKERS)

stock("MistralForCausalLM", padded, **DECODER, sliding_window=4)
stock("Gemma2ForCausalLM", padded, **DECODER, head_dim=8, sliding_window=4)
stock("Phi3ForCausalLM", text, **DECODER)
stock("GPTNeoXForCausalLM", padded, **TEXT)
stock("FalconForCausalLM", text, **TEXT)
stock("BloomForCausalLM", padded, **TEXT)
stock("OPTForCausalLM", padded, **TEXT, ffn_dim=48, word_embed_proj_dim=32)
stock(
    "Qwen3MoeForCausalLM",
    text,
    **DECODER,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=16,
)
stock("MambaForCausalLM", text, vocab_size=96, hidden_size=16, state_size=4, num_hidden_layers=1)
stock("RobertaModel", padded, **TEXT)
stock(
    "DebertaV2Model",
    padded,
    **TEXT,
    relative_attention=True,
    position_buckets=8,
    pos_att_type=["p2c", "c2p"],
)
stock("ModernBertModel", padded, **TEXT, cls_token_id=1, sep_token_id=2, local_attention=4)
stock("BartForConditionalGeneration", pair, **SEQ2SEQ)
stock(
    "CLIPModel",
    lambda: {**text(), **pixels()},
    text_config=TEXT,
    vision_config={**SMALL, "image_size": 32, "patch_size": 8},
)
stock("Dinov2Model", pixels, **SMALL, image_size=48, patch_size=8)
stock(
    "SwinModel",
    pixels,
    image_size=32,
    patch_size=2,
    embed_dim=8,
    depths=[2, 2],
    num_heads=[2, 2],
    window_size=4,
)
stock(
    "Wav2Vec2Model",
    lambda: {"input_values": torch.randn(2, 200)},
    **SMALL,
    conv_dim=(8, 8),
    conv_stride=(4, 2),
    conv_kernel=(8, 3),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
)
stock(
    "HubertForCTC",
    lambda: {"input_values": torch.randn(2, 200), "labels": torch.randint(1, 20, (2, 4))},
    **SMALL,
    conv_dim=(8, 8),
    conv_stride=(4, 2),
    conv_kernel=(8, 3),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
)
vision("convnext_atto", depths=(1, 1, 1, 1))
vision("mobilenetv3_small_050")
vision("test_efficientnet")
vision("test_nfnet")
vision("test_vit", img_size=32)
MAKERS["nn.GRU"] = recurrent(nn.GRU)
OTHERS = [name for name in MAKERS if name not in CORE]
