"""Makes every kind of cache from four photos, reads each back, and draws previews. Run `make demo`."""

import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import DataLoader

import common
import datasets
from examples import stand_ins

HERE = Path(__file__).parent
OUTPUT = Path("demo_output")


def main() -> None:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    photos, intern, annotations = lay_out_data()
    vae, tokenizer, t5, pyramid, sd = get_models()

    latents = f"extract_vae_latents --data-path {photos} --vae {vae} --image-size 256"
    codes = f"extract_vq_codes --data-path {photos} --code-path {OUTPUT}/codes_flip --vq-ckpt {tokenizer}"
    text = f"extract_text_features --anno-file {annotations} --model-path {pyramid} --output {OUTPUT}/text"
    attention = f"extract_sd_attention --image-root {photos} --cache-dir {OUTPUT}/attention --sd-version {sd}"
    attention += " --image-size 256"
    run(latents, ranks=2)
    for command in (codes, text, attention):
        run(command)

    run(f"extract_vae_latents --layout repa --data-path {photos} --vae {vae} --image-size 128")
    run(f"{latents} --stats {OUTPUT}/latent_stats.json")
    for layout in ("pixart-alpha", "pixart-sigma"):
        run(f"extract_vae_latents --layout {layout} --data-path {intern} --vae {vae} --image-size 128")
        run(f"extract_text_features --layout {layout} --data-path {intern} --model-path {t5}")
    run(
        f"extract_vae_latents --layout pixart-sigma --data-path {intern} --vae {vae} --image-size 256 "
        "--multi-scale"
    )
    shards = f"--layout webdataset --data-path {photos} --output {OUTPUT}/latent_shards"
    run(f"extract_vae_latents {shards} --vae {vae} --image-size 128")
    shards = f"--layout webdataset --data-path {photos} --output {OUTPUT}/text_shards"
    run(f"extract_text_features {shards} --model-path {t5} --no-images")

    print("\nWan's autoencoder is too large for a demo. A STAND-IN with random weights.")
    wan = stand_ins.vae(OUTPUT / "stand_ins" / "wan", "wan")
    video = (
        f"extract_vae_latents --layout webdataset --data-path {film(photos)} --output {OUTPUT}/video_shards"
    )
    video += f" --vae {wan} --frames 9 --size 96x128"
    run(video)
    entry = f'image_directory = "{photos}/things"\ncache_directory = "{OUTPUT}/musubi"\nresolution = 128'
    (OUTPUT / "dataset.toml").write_text(f'[[datasets]]\n{entry}\ncaption_extension = ".txt"\n')
    run(f"extract_vae_latents --layout musubi --data-path {OUTPUT}/dataset.toml --vae {wan}")

    draw_batches(intern, annotations)
    text = f"extract_text_features --layout pixart-sigma --data-path {intern} --model-path {t5}"
    previews = {"latents": latents, "video": video, "codes": codes, "text": text, "attention": attention}
    for name, command in previews.items():
        run(f"{command} --preview {OUTPUT}/previews/{name}.png")
    print(f"\nThe caches are in {OUTPUT}/, and their previews in {OUTPUT}/previews/.")


def lay_out_data() -> tuple[Path, Path, Path]:
    photos, intern, annotations = OUTPUT / "InternImgs", OUTPUT / "InternData", OUTPUT / "captions.jsonl"
    shutil.copytree(HERE / "photos", photos)
    (intern / "partition").mkdir(parents=True)
    for folder in (intern, intern / "partition"):
        shutil.copy(HERE / "captions.json", folder / "data_info.json")
    with annotations.open("w") as lines:
        for row in json.loads((HERE / "captions.json").read_text()):
            (photos / row["path"]).with_suffix(".txt").write_text(row["prompt"])
            print(json.dumps({"text": row["prompt"], "text_fea": f"{Path(row['path']).stem}.pt"}), file=lines)
    return photos, intern, annotations


def film(photos: Path) -> Path:
    """A GIF for each photo, which pans across it."""
    clips = OUTPUT / "clips"
    clips.mkdir()
    for caption in photos.glob("*/*.txt"):
        [photo] = set(caption.parent.glob(f"{caption.stem}.*")) - {caption}
        with Image.open(photo) as image:
            first, *others = (image.crop((left, 50, left + 256, 242)) for left in range(0, 180, 20))
        first.save(clips / f"{caption.stem}.gif", save_all=True, append_images=others, duration=100)
        shutil.copy(caption, clips)
    return clips


def get_models() -> tuple[str, ...]:
    models = OUTPUT / "stand_ins"
    find, find_file = common.models.locate, common.models.locate_file
    vae = real_or("stabilityai/sd-vae-ft-ema", find, lambda: stand_ins.vae(models / "vae"))
    name = "FoundationVision/LlamaGen/vq_ds16_c2i.pt"
    tokenizer = real_or(name, find_file, lambda: stand_ins.llamagen(models / "llamagen" / "vq16.pt"))
    t5 = real_or("google/flan-t5-small", find, lambda: stand_ins.t5(models / "t5"))
    find(t5, kind="tokenizer")
    print("Pyramid Flow's CLIP and Stable Diffusion are too large for a demo. STAND-INS with random weights.")
    pyramid = stand_ins.pyramid(models / "pyramid", t5=find(t5).path)
    return vae, tokenizer, t5, str(pyramid), str(stand_ins.stable_diffusion(models / "sd"))


def real_or(name: str, fetch: Callable[[str], object], stand_in: Callable[[], Path]) -> str:
    try:
        fetch(name)
    except common.errors.UsageError:
        print(f"{name} cannot be fetched. A STAND-IN with random weights takes its place.", flush=True)
        return str(stand_in())
    print(f"{name}: real weights.", flush=True)
    return name


def run(command: str, ranks: int = 1) -> None:
    script, *arguments = shlex.split(command)
    launcher = "python" if ranks == 1 else f"torchrun --standalone --nproc-per-node {ranks}"
    print(f"\n$ {launcher} {script}.py {shlex.join(arguments)}", flush=True)
    if ranks == 1:  # in this process, to import the libraries only once
        if status := import_module(script).app(arguments, standalone_mode=False):
            sys.exit(status)
    else:
        torchrun = [sys.executable, "-m", "torch.distributed.run", *launcher.split()[1:]]
        subprocess.run([*torchrun, HERE.parent / f"{script}.py", *arguments], check=True)


def draw_batches(intern: Path, annotations: Path) -> None:
    features: dict[str, Any] = {"load_vae_feat": True, "load_t5_feat": True, "strict": True}
    buckets = datasets.InternalDataMSSigma(intern, resolution=256, **features)
    plain = [
        datasets.DDTLatents(OUTPUT / "InternImgs_256_latent"),
        datasets.RepaLatents(OUTPUT / "InternImgs_128_repa"),
        datasets.VQCodes(OUTPUT / "codes_flip"),
        datasets.PyramidText(annotations, OUTPUT / "text"),
        datasets.AttentionMaps(OUTPUT / "attention"),
        datasets.InternalData(intern, resolution=128, **features),
        datasets.InternalDataSigma(intern, resolution=128, **features),
    ]
    loaders: list[DataLoader] = [DataLoader(dataset, batch_size=2) for dataset in plain]
    loaders.append(DataLoader(buckets, batch_sampler=datasets.BucketBatchSampler(buckets, 2)))
    joined = datasets.ShardDataset([OUTPUT / "latent_shards", OUTPUT / "text_shards"])
    loaders.append(DataLoader(joined, batch_size=2))
    loaders.append(DataLoader(datasets.ShardReader(OUTPUT / "video_shards", batch_size=2), batch_size=None))
    print("\nA batch from each loader:")
    for loader in loaders:
        batch = next(iter(loader))
        parts = batch.values() if isinstance(batch, dict) else batch
        shapes = [f"{str(part.dtype)[6:]} {tuple(part.shape)}" for part in parts if hasattr(part, "shape")]
        print(f"  {type(loader.dataset).__name__:20} {', '.join(shapes)}")


if __name__ == "__main__":
    main()
