import functools
import json
import re
import shutil
import sys
import types

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from safetensors.torch import load_file, save_file

from common import autoencoders, transforms
from common.errors import UsageError
from common.models.fingerprint import fingerprint
from examples import stand_ins

KINDS = {
    "sd": ("AutoencoderKL", 4),
    "sdxl": ("AutoencoderKL", 4),
    "flux": ("AutoencoderKL", 16),
    "flux2": ("AutoencoderKLFlux2", 32),
    "dc": ("AutoencoderDC", 8),
    "qwen": ("AutoencoderKLQwenImage", 16),
}
VIDEO_KINDS = {  # the class, and by how much it downscales space and time
    "wan": ("AutoencoderKLWan", 8, 4),
    "wan2.2": ("AutoencoderKLWan", 16, 4),
    "hunyuan": ("AutoencoderKLHunyuanVideo", 8, 4),
    "cogvideox": ("AutoencoderKLCogVideoX", 8, 4),
    "ltx": ("AutoencoderKLLTXVideo", 32, 8),
    "ltx2": ("AutoencoderKLLTX2Video", 32, 8),
    "hunyuan1.5": ("AutoencoderKLHunyuanVideo15", 16, 4),
}
WEIGHTS = "diffusion_pytorch_model.safetensors"
PIXELS = torch.rand(2, 3, 32, 48, generator=torch.Generator().manual_seed(0)) * 2 - 1


@pytest.fixture(scope="module")
def folder_of(models):
    return lambda kind: models.make("vae", f"tiny-{kind}", kind)


@pytest.fixture
def edited(folder_of, tmp_path):
    def copy_with(kind, without=(), **changes):
        path = shutil.copytree(folder_of(kind), tmp_path / "edited") / "config.json"
        config = json.loads(path.read_text()) | changes
        path.write_text(json.dumps({key: value for key, value in config.items() if key not in without}))
        return path.parent

    return copy_with


def stock(kind, folder):
    return getattr(diffusers, (KINDS | VIDEO_KINDS)[kind][0]).from_pretrained(folder).requires_grad_(False)


def load(source, **options):
    return autoencoders.describe(source, **options).load("cpu", torch.float32)


def assert_same_weights(model, reference):
    assert type(model) is type(reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def renamed(tensors, rules):
    def rename(name):
        return functools.reduce(lambda text, rule: re.sub(*rule, text), rules, name)

    return {rename(name): tensor for name, tensor in tensors.items()}


def in_ldm_names(model):
    """Checked against diffusers' converter, which goes the other way."""
    last = len(model.config.block_out_channels) - 1
    rules = [
        (r"up_blocks\.(\d)", lambda match: f"up.{last - int(match[1])}"),
        (r"mid_block.resnets.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("down_blocks", "down"),
        ("resnets", "block"),
        ("attentions", "attn"),
        (r"samplers.0", "sample"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        (r"to_([qkv])", r"\1"),
    ]
    tensors = renamed(model.state_dict(), rules)
    tensors = {name: value[..., None, None] if value.ndim == 2 else value for name, value in tensors.items()}
    expected = {name: value for name, value in model.state_dict().items() if not name.startswith("bn.")}
    if "AttnDownEncoderBlock2D" not in model.config.down_block_types:  # which the converter does not know
        torch.testing.assert_close(convert_ldm_vae_checkpoint(tensors, model.config), expected)
    return tensors


def with_32_groups(cls=diffusers.AutoencoderKL, **config):
    """The smallest model that has the published ones' number of groups."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return cls(block_out_channels=[32, 64, 64], **blocks, **config).eval().requires_grad_(False)


@pytest.mark.parametrize("kind", KINDS)
def test_encoding_and_decoding_equal_the_stock_class(folder_of, kind):
    described, reference = autoencoders.describe(folder_of(kind)), stock(kind, folder_of(kind))
    model = described.load("cpu", torch.float32)
    mean, logvar = autoencoders.posterior(model, PIXELS)
    assert (described.channels, described.downscale) == (KINDS[kind][1], 8)
    assert mean.shape == (2, described.channels, 4, 6)

    encoded = reference.encode(PIXELS[:, :, None] if kind == "qwen" else PIXELS)
    latents = encoded.latent if kind == "dc" else encoded.latent_dist.mean
    torch.testing.assert_close(mean, latents.view_as(mean))
    torch.testing.assert_close(logvar, None if kind == "dc" else encoded.latent_dist.logvar.view_as(mean))
    pixels = reference.decode(latents).sample.clamp(-1, 1)
    torch.testing.assert_close(autoencoders.decode(model, mean.double()), pixels.view_as(PIXELS))


@pytest.mark.parametrize("kind", VIDEO_KINDS)
def test_a_video_autoencoder_takes_an_image_as_a_clip_of_one_frame(folder_of, kind):
    described, reference = autoencoders.describe(folder_of(kind)), stock(kind, folder_of(kind))
    assert (described.downscale, described.frame_step) == VIDEO_KINDS[kind][1:]
    model, pixels = described.load("cpu", torch.float32), PIXELS.repeat(1, 1, 2, 2)[..., :64]
    reference.enable_slicing()  # HunyuanVideo 1.5's fails on a batch
    mean, logvar = autoencoders.posterior(model, pixels)
    expected = reference.encode(pixels[:, :, None]).latent_dist
    assert mean.shape == (2, described.channels, *[64 // described.downscale] * 2)
    torch.testing.assert_close((mean, logvar), (expected.mean[:, :, 0], expected.logvar[:, :, 0]))
    decoded = reference.decode(expected.mean).sample.clamp(-1, 1)
    model.enable_slicing()
    torch.testing.assert_close(autoencoders.decode(model, mean), decoded[:, :, 0], atol=1e-4, rtol=1e-4)


def test_cogvideox_takes_the_batch_of_stills_that_a_gpu_gets():
    with torch.device("meta"):  # the published widths, as the trouble starts at 2 GiB
        model, stills = diffusers.AutoencoderKLCogVideoX(layers_per_block=1), torch.empty(3, 3, 1024, 1024)
    assert autoencoders.posterior(model, stills)[0].shape == (3, 16, 128, 128)


def test_an_ltx_decoder_that_denoises_is_told_of_no_noise(tmp_path):
    model = load(stand_ins.vae(tmp_path, "ltx", timestep_conditioning=True))
    latents = torch.randn(1, 8, 2, 1, 1)
    expected = model.decode(latents, torch.zeros(1)).sample.clamp(-1, 1)
    torch.testing.assert_close(autoencoders.decode(model, latents), expected)


@pytest.mark.parametrize(
    ("kind", "installed", "needed"),
    [("dc", "0.31.0", "0.32"), ("wan", "0.32.2", "0.33"), ("wan2.2", "0.34.0", "0.35")],
)
def test_a_family_names_the_diffusers_that_it_needs(folder_of, monkeypatch, kind, installed, needed):
    folder = folder_of(kind)
    monkeypatch.setattr(diffusers, "__version__", installed)
    with pytest.raises(UsageError, match=f"needs diffusers {needed} or later, and this is {installed}"):
        load(folder)
    monkeypatch.setattr(diffusers, "__version__", f"{needed}.0.dev0")
    assert not load(folder).training


@pytest.mark.parametrize("kind", ["sd", "flux2", "dc", "qwen"])
def test_the_posterior_never_reads_a_value(folder_of, kind):
    # On the meta device, whatever would wait for a GPU raises instead.
    mean, _ = autoencoders.posterior(load(folder_of(kind)).to("meta"), PIXELS.to("meta"))
    assert mean.shape == (2, KINDS[kind][1], 4, 6)


def test_the_posterior_uses_a_replaced_encoder_and_clamps_logvar_alone(folder_of):
    moments = torch.tensor([-100.0, 0.5, 100.0]).expand(1, 32, 1, 3)
    model = load(folder_of("flux"))
    model.encoder = torch.nn.Identity()
    mean, logvar = autoencoders.posterior(model, moments)
    assert (mean[0, 0, 0].tolist(), logvar[0, 0, 0].tolist()) == ([-100, 0.5, 100], [-30, 0.5, 20])


@pytest.mark.parametrize(
    ("kind", "scale", "shift"),
    [("sd", 0.18215, 0), ("sdxl", 0.13025, 0), ("flux", 0.3611, 0.1159), ("dc", 0.41407, 0)],
)
def test_plain_scales(folder_of, kind, scale, shift):
    scaling = autoencoders.describe(folder_of(kind)).scaling()
    assert scaling == {"scaling_factor": scale, "shift_factor": shift, "latent_patch": 1}


def scaled(latents, scaling):
    scale, shift = (torch.tensor(scaling[key]).view(-1, 1, 1) for key in ("scaling_factor", "shift_factor"))
    return (F.pixel_unshuffle(latents, scaling["latent_patch"]) - shift) * scale


def test_scales_for_each_channel(folder_of, edited):
    config, latents = stock("qwen", folder_of("qwen")).config, torch.randn(2, 16, 4, 4)
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (config.latents_mean, config.latents_std))
    scaling = autoencoders.describe(folder_of("qwen")).scaling()
    torch.testing.assert_close(scaled(latents, scaling), (latents - mean) / std)

    playground = edited("sdxl", latents_mean=[1, 2, 3, 4], latents_std=[1, 2, 4, 8], scaling_factor=0.5)
    assert autoencoders.describe(playground).scaling() == {
        "scaling_factor": [0.5, 0.25, 0.125, 0.0625],
        "shift_factor": [1, 2, 3, 4],
        "latent_patch": 1,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_flux2s_scale_is_its_batch_norm(edited, dtype):
    folder = edited("flux2", batch_norm_eps=0.5)
    stock("flux2", folder).to(dtype).save_pretrained(folder / "vae")
    latents = torch.randn(2, 32, 4, 6)
    expected = stock("flux2", folder / "vae").float().bn(diffusers.Flux2Pipeline._patchify_latents(latents))
    torch.testing.assert_close(scaled(latents, autoencoders.describe(folder).scaling()), expected)


def test_a_model_saved_as_sd_vae_ft_ema_was(folder_of, edited):
    """No scaling_factor in the config, and the attention layers' first names."""
    folder = edited("sd", without=["scaling_factor", "shift_factor", "use_quant_conv"])
    rules = [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")]
    save_file(renamed(load_file(folder_of("sd") / WEIGHTS), rules), folder / WEIGHTS)
    reference = stock("sd", folder)
    assert autoencoders.describe(folder).scaling()["scaling_factor"] == reference.config.scaling_factor
    for source in (folder, folder / WEIGHTS):
        assert_same_weights(load(source), stock("sd", folder_of("sd")))


def test_no_scale_is_assumed_for_other_models(edited):
    with pytest.raises(UsageError, match="gives no scale"):
        autoencoders.describe(edited("flux", without=["scaling_factor"])).scaling()


@pytest.mark.parametrize(("kind", "step"), [("sd", 8), ("flux2", 16), ("dc", 8), ("qwen", 8)])
def test_sizes(folder_of, kind, step):
    described = autoencoders.describe(folder_of(kind))
    described.check_size(step, 3 * step)
    for size in [(step, step * 3 // 2), (step * 3 // 2, step), (0, step), (-step, step)]:
        with pytest.raises(UsageError, match=f"downscales by 8.*multiple of {step}"):
            described.check_size(*size)


def test_qwen_image_21_takes_the_sizes_of_its_pipeline(folder_of):
    described = autoencoders.describe(folder_of("qwen2.1"))
    with pytest.raises(UsageError, match=f"multiple of {2 * described.downscale}"):
        described.check_size(3 * described.downscale, 4 * described.downscale)
    buckets = transforms.bucket_table(256, multiple=32, side_step=32)
    assert not any(side % 32 for shape in buckets.values() for side in shape)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_class_name": "AutoencoderTiny"}, "class AutoencoderTiny. Give one of: AutoencoderKL,"),
        ({"in_channels": 4}, "takes 4 channels"),
        ({"block_out_channels": None}, "does not describe"),
    ],
)
def test_models_that_are_not_known_are_refused(edited, changes, message):
    with pytest.raises(UsageError, match=message):
        autoencoders.describe(edited("sd", **changes))


@pytest.mark.parametrize("kind", ["sd", "flux", "flux2", "dc", "qwen", "wan2.2", "ltx"])
def test_a_single_file_in_diffusers_names(folder_of, tmp_path, kind):
    folder = folder_of(kind)
    whole, alone = autoencoders.describe(folder), shutil.copy(folder / WEIGHTS, tmp_path / "ae.safetensors")
    for source, config in [(folder / WEIGHTS, None), (alone, folder), (alone, folder / "config.json")]:
        single = autoencoders.describe(source, config=config)
        assert (single.scaling(), fingerprint(single.files)) == (whole.scaling(), fingerprint(whole.files))
    model = single.load("cpu", torch.float32)
    assert_same_weights(model, stock(kind, folder))
    assert not any(tensor.is_meta for tensor in model.buffers())


@pytest.mark.parametrize(
    ("name", "prefix", "config"),
    [
        ("vae.safetensors", "", {"layers_per_block": 2}),
        ("ae.sft", "", {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}),
        ("vae.pt", "", {"mid_block_add_attention": False}),
        ("sd.ckpt", "first_stage_model.", {}),
        ("flux.safetensors", "vae.", {}),
    ],
)
def test_a_single_file_in_ldm_names_needs_no_config_except_for_its_scale(tmp_path, name, prefix, config):
    reference = with_32_groups(**config)
    tensors = {prefix + key: value for key, value in in_ldm_names(reference).items()}
    tensors |= {f"{prefix}loss.logvar": torch.zeros(1), "model.diffusion_model.out.bias": torch.zeros(4)}
    if name.endswith("pt"):
        torch.save(
            {"state_dict": tensors, "epoch": 3}, tmp_path / name, _use_new_zipfile_serialization=bool(prefix)
        )
    else:
        save_file(tensors, tmp_path / name)
    (tmp_path / "config.json").write_text('{"_class_name": "UNet2DConditionModel"}')

    described = autoencoders.describe(tmp_path / name)
    assert (described.channels, described.downscale) == (reference.config.latent_channels, 4)
    model = described.load("cpu", torch.float32)
    assert_same_weights(model, reference)
    torch.testing.assert_close(model(PIXELS).sample, reference(PIXELS).sample)
    assert model.config.scaling_factor is None
    with pytest.raises(UsageError, match="--vae-config"):
        described.scaling()


@pytest.mark.parametrize(
    ("key", "decoder_attends"), [("model", False), ("state_dict", True)], ids=["MAR", "VA-VAE"]
)
def test_a_single_file_with_attention_in_its_last_block(tmp_path, key, decoder_attends):
    torch.manual_seed(0)
    up = ["Attn" * decoder_attends + "UpDecoderBlock2D", "UpDecoderBlock2D"]
    model = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D", "AttnDownEncoderBlock2D"],
        up_block_types=up,
        block_out_channels=[32, 64],
        layers_per_block=2,
        latent_channels=16,
    ).requires_grad_(False)
    tensors = in_ldm_names(model)
    others = dict.fromkeys(
        ["loss.logvar", "foundation_model.model.norm.weight", "linear_proj.weight"], PIXELS
    )
    torch.save({key: tensors | others}, tmp_path / "kl16.ckpt")
    loaded = load(tmp_path / "kl16.ckpt")
    moments = torch.cat(autoencoders.posterior(loaded, PIXELS), dim=1)
    torch.testing.assert_close(moments, latent_diffusions_encoder(tensors, PIXELS), atol=1e-4, rtol=0)
    assert_same_weights(loaded, model)
    (tmp_path / "scale.json").write_text('{"scaling_factor": 0.2325}')
    scaling = autoencoders.describe(tmp_path / "kl16.ckpt", config=tmp_path / "scale.json").scaling()
    assert scaling == {"scaling_factor": 0.2325, "shift_factor": 0, "latent_patch": 1}

    def scaled_by(content):
        (tmp_path / "scale.json").write_text(json.dumps(content))
        return autoencoders.describe(tmp_path / "kl16.ckpt", config=tmp_path / "scale.json").scaling()

    assert scaled_by({"count": 9, "mean": [1] * 16, "std": [4] * 16})["scaling_factor"] == [0.25] * 16
    for wrong in ({"latents_mean": [1] * 16}, {"mean": [1], "std": [1]}, {"scaling_factor": "0.2"}):
        with pytest.raises(UsageError, match="a list of 16 numbers"):
            scaled_by(wrong)


def latent_diffusions_encoder(tensors, x):
    """With two levels, straight from the tensors. Its attention has one head, after each block."""

    def conv(name, x, **options):
        weight = tensors[f"{name}.weight"]
        return F.conv2d(x, weight, tensors[f"{name}.bias"], **options or {"padding": weight.shape[-1] // 2})

    def norm(name, x):
        return F.group_norm(x, 32, tensors[f"{name}.weight"], tensors[f"{name}.bias"], eps=1e-6)

    def block(name, x):
        inner = conv(f"{name}.conv1", F.silu(norm(f"{name}.norm1", x)))
        inner = conv(f"{name}.conv2", F.silu(norm(f"{name}.norm2", inner)))
        return inner + (x if x.shape == inner.shape else conv(f"{name}.nin_shortcut", x))

    def attend(name, x):
        q, k, v = (conv(f"{name}.{each}", norm(f"{name}.norm", x)).flatten(2) for each in "qkv")
        mixed = v @ (q.mT @ k / x.shape[1] ** 0.5).softmax(-1).mT
        return x + conv(f"{name}.proj_out", mixed.view_as(x))

    x = block("encoder.down.0.block.1", block("encoder.down.0.block.0", conv("encoder.conv_in", x)))
    x = conv("encoder.down.0.downsample.conv", F.pad(x, (0, 1, 0, 1)), stride=2)
    for number in range(2):
        x = attend(f"encoder.down.1.attn.{number}", block(f"encoder.down.1.block.{number}", x))
    x = block("encoder.mid.block_2", attend("encoder.mid.attn_1", block("encoder.mid.block_1", x)))
    return conv("quant_conv", conv("encoder.conv_out", F.silu(norm("encoder.norm_out", x))))


def test_flux2_in_its_makers_names(tmp_path):
    reference = with_32_groups(diffusers.AutoencoderKLFlux2, layers_per_block=1)
    rules = [("^quant_conv", "encoder.quant_conv"), ("^post_quant_conv", "decoder.post_quant_conv")]
    save_file(renamed(in_ldm_names(reference), rules), tmp_path / "ae.safetensors")
    assert_same_weights(load(tmp_path / "ae.safetensors"), reference)
    scaling = autoencoders.describe(tmp_path / "ae.safetensors").scaling()  # It needs no config.
    assert scaling["shift_factor"] == reference.bn.running_mean.tolist() and scaling["latent_patch"] == 2


def test_qwen_image_in_comfyui_names(tmp_path):
    reference = diffusers.AutoencoderKLQwenImage(base_dim=8)
    reference.save_config(tmp_path)
    layers = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
    rules = [
        (r"\.((?:norm|conv)[12])\.", lambda match: f".residual.{layers[match[1]]}."),
        (r"up_blocks.(\d).resnets.(\d)", lambda match: f"upsamples.{4 * int(match[1]) + int(match[2])}"),
        (r"up_blocks.(\d).upsamplers.0", lambda match: f"upsamples.{4 * int(match[1]) + 3}"),
        (r"mid_block.resnets.(\d)", lambda match: f"middle.{2 * int(match[1])}"),
        ("mid_block.attentions.0", "middle.1"),
        ("down_blocks", "downsamples"),
        ("conv_shortcut", "shortcut"),
        ("conv_in|^quant_conv", "conv1"),
        ("^post_quant_conv", "conv2"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
    ]
    save_file(renamed(reference.state_dict(), rules), tmp_path / "qwen.safetensors")
    assert_same_weights(load(tmp_path / "qwen.safetensors"), reference)
    (tmp_path / "config.json").unlink()  # Its shapes are enough.
    torch.testing.assert_close(load(tmp_path / "qwen.safetensors").state_dict(), reference.state_dict())
    scaling = autoencoders.describe(tmp_path / "qwen.safetensors").scaling()
    assert scaling["shift_factor"] == reference.config.latents_mean
    assert scaling["scaling_factor"] == [1 / std for std in reference.config.latents_std]


def test_dc_ae_in_its_makers_names(tmp_path):
    sides = {"block_out_channels": [8, 16], "layers_per_block": [1, 1], "qkv_multiscales": [[], []]}
    config = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()}
    reference = diffusers.AutoencoderDC(latent_channels=4, **config)
    reference.save_config(tmp_path)
    rules = [
        (r"(?:down|up)_blocks.(\d).(\d)", r"stages.\1.op_list.\2.main"),
        (r"main.(conv\d?)\.", r"main.\1.conv."),
        (r"main.norm\.", "main.conv2.norm."),
        ("conv_in", "project_in.conv"),
        ("encoder.conv_out", "encoder.project_out.main.op_list.0.conv"),
        ("decoder.norm_out", "decoder.project_out.op_list.0"),
        ("decoder.conv_out", "decoder.project_out.op_list.2.conv"),
    ]
    save_file(renamed(reference.state_dict(), rules), tmp_path / "dc.safetensors")
    assert_same_weights(load(tmp_path / "dc.safetensors"), reference)


def test_a_lightning_checkpoint_loads_without_lightning_and_other_objects_do_not(
    folder_of, tmp_path, monkeypatch
):
    module = "pytorch_lightning.callbacks.model_checkpoint"
    known, unknown = (type(name, (), {"__module__": module}) for name in ("ModelCheckpoint", "Other"))
    tensors = load_file(folder_of("sd") / WEIGHTS)
    with monkeypatch.context() as patch:
        for name in ("pytorch_lightning", module):
            patch.setitem(sys.modules, name, types.SimpleNamespace(ModelCheckpoint=known, Other=unknown))
        torch.save({"state_dict": tensors, "callbacks": {known: {"best": None}}}, tmp_path / "known.ckpt")
        torch.save({"state_dict": tensors, "callbacks": unknown()}, tmp_path / "unknown.ckpt")
    assert_same_weights(load(tmp_path / "known.ckpt", config=folder_of("sd")), stock("sd", folder_of("sd")))
    with pytest.raises(UsageError, match="could run code"):
        autoencoders.describe(tmp_path / "unknown.ckpt")


def test_single_files_that_cannot_be_used(folder_of, tmp_path):
    sd, tensors = folder_of("sd"), load_file(folder_of("sd") / WEIGHTS)
    save_file(tensors, tmp_path / "sd.safetensors")
    save_file({"unet.weight": torch.zeros(1)}, tmp_path / "lora.safetensors")
    save_file(
        {key: value for key, value in tensors.items() if "conv_out" not in key}, tmp_path / "cut.safetensors"
    )
    shutil.copy(folder_of("dc") / WEIGHTS, tmp_path / "dc.safetensors")
    (tmp_path / "page.ckpt").write_text("<html>Not found</html>")
    (tmp_path / "v1.yaml").write_text("model: {}")
    for name, config, message in [
        ("absent.safetensors", None, "does not exist"),
        ("page.ckpt", None, "not a PyTorch checkpoint"),
        ("lora.safetensors", None, "holds no autoencoder"),
        ("dc.safetensors", None, "do not tell its architecture.*--vae-config"),
        ("sd.safetensors", folder_of("flux"), "latent_channels is 4, not 16"),
        ("sd.safetensors", tmp_path / "absent.json", "absent.json does not exist"),
        ("sd.safetensors", tmp_path / "v1.yaml", "not a .json file"),
        ("sd.safetensors", tmp_path, "has no config"),
        ("cut.safetensors", sd, "lack decoder.conv_out.bias and 3 more"),
        ("dc.safetensors", sd, "does not fit"),
        (sd, sd, "--vae-config is for a single file"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(tmp_path / name, config=config)
