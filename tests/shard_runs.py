"""The two scripts on small data, for the tests of sample tables and of joins."""

from tests.support import image_bytes, noise, put, run


def picture(seed, height=16, width=16):
    return image_bytes(noise(seed, height, width))


class Shards:
    """Runs the scripts in one folder. Outputs are named by their paths under it."""

    def __init__(self, folder, models):
        self.folder, self.models = folder, models

    def latents(self, data, output="latents", *arguments, **flags):
        flags = {"vae": self.models.vae, "image_size": 16} | flags
        return self._run("extract_vae_latents", data, output, *arguments, **flags)

    def text(self, data, output="text", *arguments, **flags):
        flags = {"model_path": self.models.t5} | flags
        return self._run("extract_text_features", data, output, *arguments, **flags)

    def captions(self, data, output="text", *arguments, **flags):
        return self.text(data, output, "--no-images", *arguments, **flags)

    def photos(self, numbers, name="photos"):
        for number in numbers:
            put(self.folder / name / f"{number:04d}.png", picture(number))
            put(self.folder / name / f"{number:04d}.txt", caption(number))

    def parquet(self, name, rows, **options):
        import pandas as pd

        pd.DataFrame(rows).to_parquet(put(self.folder / name, b""), **options)

    def _run(self, script, data, output, *arguments, **flags):
        flags = {"layout": "webdataset", "device": "cpu", "num_workers": 0} | flags
        return run(script, *arguments, data_path=data, output=output, **flags)


def caption(number):
    """The stand-in's tokenizer knows these words, so different numbers get different features."""
    return " ".join(
        ["cat", "dog", "red", "car"][int(digit) % 4] + " a" * (int(digit) // 4) for digit in str(number)
    )
