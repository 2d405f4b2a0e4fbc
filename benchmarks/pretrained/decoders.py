"""Two trained decoders as SavedModels of their plain forward pass, with no cache."""

import json
from pathlib import Path

import numpy as np

GPT = "distilbert/distilgpt2"
LLAMA = "HuggingFaceTB/SmolLM2-135M"


def export_gpt(folder: Path) -> None:
    import tensorflow as tf
    from transformers import TFAutoModelForCausalLM

    model = TFAutoModelForCausalLM.from_pretrained(GPT)

    @tf.function(input_signature=[tf.TensorSpec((1, None), tf.int32)])
    def serve(input_ids):
        return {"logits": model(input_ids).logits}

    tf.saved_model.save(model, folder, signatures=serve)


def export_llama(folder: Path) -> None:
    """Export a Llama that is written here, since `transformers` has none for TensorFlow."""
    import tensorflow as tf
    from huggingface_hub import hf_hub_download
    from safetensors.tensorflow import load_file

    config = json.loads(Path(hf_hub_download(LLAMA, "config.json")).read_text())
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    size = config["hidden_size"] // heads
    frequencies = np.float32(config["rope_theta"] ** -(np.arange(0, size, 2) / size))
    model = tf.Module()
    model.weights = {
        name.removeprefix("model.").removesuffix(".weight"): tf.Variable(tf.cast(value, "float32"))
        for name, value in load_file(hf_hub_download(LLAMA, "model.safetensors")).items()
    }

    def dense(x, name):
        return tf.matmul(x, model.weights[name], transpose_b=True)

    def norm(x, name):
        mean_square = tf.reduce_mean(tf.square(x), -1, keepdims=True)
        return x * tf.math.rsqrt(mean_square + config["rms_norm_eps"]) * model.weights[name]

    def attention(x, name, positions):
        angles = tf.cast(positions, "float32")[:, None, None] * np.tile(frequencies, 2)

        def rotated(h):
            first, second = tf.split(h, 2, -1)
            return h * tf.cos(angles) + tf.concat([-second, first], -1) * tf.sin(angles)

        q, k, v = (
            tf.reshape(dense(x, f"{name}.{part}_proj"), (1, -1, count, size))
            for part, count in (("q", heads), ("k", shared), ("v", shared))
        )
        k, v = (tf.repeat(each, heads // shared, 2) for each in (rotated(k), v))
        scores = tf.einsum("bqhd,bkhd->bhqk", rotated(q), k) / size**0.5
        scores = tf.where(positions[:, None] >= positions, scores, -1e9)
        mixed = tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(scores), v)
        return dense(tf.reshape(mixed, (1, -1, heads * size)), f"{name}.o_proj")

    def feed_forward(x, name):
        gate = tf.nn.silu(dense(x, f"{name}.gate_proj"))
        return dense(gate * dense(x, f"{name}.up_proj"), f"{name}.down_proj")

    @tf.function(input_signature=[tf.TensorSpec((1, None), tf.int32)])
    def serve(input_ids):
        positions = tf.range(tf.shape(input_ids)[1])
        x = tf.gather(model.weights["embed_tokens"], input_ids)
        for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
            x += attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", positions)
            x += feed_forward(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        return {"logits": dense(norm(x, "norm"), "embed_tokens")}

    tf.saved_model.save(model, folder, signatures=serve)
