"""What is compared: the reference workloads, shapes that nobody tuned for, and PyTorch's modes."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    # The side of a picture or patch, or the length of a text.
    size: int

    @property
    def axes(self) -> int:
        if "gpt" in self.model or self.model == "transformer":
            return 1
        return 3 if self.model == "unet3d" else 2

    def shape_of(self, batch: int | str) -> str:
        return f"{batch} × {self.size}{['', '²', '³'][self.axes - 1]}"

    def flags(self) -> list[str]:
        size = "--patch-size" if self.model.startswith("unet") else "--image-size"
        size = "--context" if self.axes == 1 else size
        return [f"--model={self.model}", f"--batch-size={self.batch}", f"{size}={self.size}"]


@dataclass(frozen=True)
class Workload:
    case: Case
    sibling: Case
    odd_batch: int
    other_sizes: tuple[int, int]
    # The batch and the size for it and its sibling on a CPU, where a whole step would take minutes.
    cpu_shapes: tuple[tuple[int, int], tuple[int, int]]

    def on_cpu(self) -> list[Case]:
        models = self.case.model, self.sibling.model
        return [Case(model, *shape) for model, shape in zip(models, self.cpu_shapes, strict=True)]

    def untuned(self) -> list[Case]:
        resized = [replace(self.case, size=size) for size in self.other_sizes]
        return [self.sibling, replace(self.case, batch=self.odd_batch), *resized]


def pictures(model: str, sibling: str) -> Workload:
    on_cpu = (16, 224), (16, 224)
    return Workload(Case(model, 64, 224), Case(sibling, 64, 224), 37, (160, 288), on_cpu)


WORKLOADS = {
    workload.case.model: workload
    for workload in [
        pictures("resnet50", "resnext50_32x4d"),
        pictures("convnext_tiny", "convnext_small"),
        pictures("mobilenetv3_large_100", "efficientnet_b0"),
        pictures("vit_base_patch16_224", "vit_small_patch16_224"),
        Workload(
            Case("gpt2", 8, 1024),
            Case("distilgpt2", 8, 1024),
            5,
            (384, 2048),
            ((2, 1024), (3, 384)),
        ),
        Workload(Case("unet3d", 2, 96), Case("unet2d", 16, 256), 3, (64, 128), ((2, 64), (4, 256))),
        Workload(
            Case("trafficnet", 64, 32), Case("vgg11_bn", 64, 32), 37, (24, 48), ((64, 32), (64, 32))
        ),
    ]
}
# Ten times the batch, the context and the volume.
TENFOLD = [
    (Case("resnet50", 64, 224), Case("resnet50", 640, 224)),
    (Case("gpt2", 2, 1024), Case("gpt2", 2, 10240)),
    (Case("unet3d", 2, 96), Case("unet3d", 2, 208)),
]
LARGEST_MODES = ["eager-bf16", "eager-checkpoint"]
IN_F32 = "--precision=f32"
OWN_MODEL = Case("transformer", 64, 256)


@dataclass(frozen=True)
class Row:
    """One run of Smolder, and the run of PyTorch that it is set against."""

    table: str
    case: Case
    mode: str
    flags: tuple[str, ...] = ()
    # Whether Smolder's budget is half of PyTorch's peak.
    halves: bool = True
    # The example that runs it through the crates, in place of the command line.
    example: str | None = None


def at_each_budget(cases: list[Case], tables: list[str]) -> list[Row]:
    fast, lean, f32 = tables
    # Checkpoints save PyTorch next to nothing on TrafficNet, and timm has none for VGG.
    deep = [case for case in cases if case.model not in ("trafficnet", "vgg11_bn")]
    return [
        *(Row(fast, case, "fastest") for case in cases),
        *(Row(lean, case, "leanest", ("--compact-state",)) for case in deep),
        *(Row(f32, case, "eager-f32", (IN_F32,)) for case in cases),
    ]


def rows(suite: str, workloads: list[Workload]) -> list[Row]:
    cases = [workload.case for workload in workloads]
    models = {case.model for case in cases}
    tenfold = [case for pair in TENFOLD if pair[0].model in models for case in pair]
    untuned = [case for workload in workloads for case in workload.untuned()]
    odd = [replace(workload.case, batch=workload.odd_batch) for workload in workloads]
    return {
        "targets": [
            *at_each_budget(cases, ["fast", "lean", "f32"]),
            *(Row("default", case, "eager-bf16", halves=False) for case in cases),
        ],
        "paths": [
            *(Row("wgpu", case, "eager-f32", ("--device=wgpu", IN_F32)) for case in cases),
            *(Row("no-cudnn", case, "fastest", ("--no-cudnn",)) for case in cases),
        ],
        "width": at_each_budget(untuned, ["untuned", "untuned-lean", "untuned-f32"]),
        "tenfold": [Row("tenfold", case, "eager-bf16", halves=False) for case in tenfold],
        "crate": [
            *(Row("crate", case, "eager-bf16", example="bench") for case in odd),
            Row("own", OWN_MODEL, "eager-f32", ("plain",), False, "transformer"),
            Row("own", OWN_MODEL, "eager-f32", ("wrapped",), True, "transformer"),
            Row("own", OWN_MODEL, "eager-bf16", ("layers",), True, "transformer"),
        ],
        "cpu": [Row("cpu", c, "cpu", ("--device=cpu",)) for w in workloads for c in w.on_cpu()],
    }[suite]
