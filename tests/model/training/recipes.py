"""Small recipes for the `data_directory` fixture."""

from siamfast_model.training.recipe import read_recipe

HEADER = """
version = 4
pretrained = ""
backdrops = { stills = 1 }
objects = { stills = 1 }
"""
STAGE = """
[[stages]]
name = "stage"
steps = {steps}
rate = [{rate}, {rate}]
backbone_rate = {backbone_rate}
tracks = 6
frames = 3
loose_box_fraction = 0.1
box_outlier_fraction = 0.1
scenes = {{ max_distractors = 2, rotation_jump_probability = 0.3 }}
"""
ARCHITECTURES = {
    "pixelwise": "backbone_widths = [8, 8, 16]\ntile_px = 48",
    "rpn": 'similarity = "rpn"\nbackbone_widths = [8, 8, 16]\nbin_px = 2.7',
    "correlation": """
similarity = "correlation"
backbone = "alexnet"
backbone_widths = [8, 8, 8, 8]
levels = [3, 3]
refine = false
bin_px = 3
""",
    "fpn": """
similarity = "fpn"
backbone_widths = [8, 8, 8]
score_channels = 4
box_channels = 4
refinement_widths = [8, 8, 8]
refinement_channels = 8
""",
}


def write_recipe(directory, *step_counts, architecture="pixelwise", rate=0.02, videos="clips"):
    """Write and read a recipe with one stage per step count. The first has a frozen backbone.

    `videos` is the table that lists the `sequences` directory.
    """
    stages = "".join(
        STAGE.format(steps=steps, rate=rate, backbone_rate=0.5 * index)
        for index, steps in enumerate(step_counts)
    )
    tables = f"{videos} = {{ sequences = 1 }}\n[architecture]\nchannels = 16\n"
    (directory / "recipe.toml").write_text(HEADER + tables + ARCHITECTURES[architecture] + stages)
    return read_recipe(directory / "recipe.toml")
