"""What the planner knows of each generation of GPU."""

from dataclasses import dataclass, replace

WARP = 32
WARPGROUP = 128
SECTOR_BYTES = 32
LINE_BYTES = 128
LAUNCH_SECONDS = 2.5e-6


@dataclass(frozen=True)
class Registers:
    """What each thread of a block may use."""

    loader: int
    consumer: int


@dataclass(frozen=True)
class Gpu:
    architecture: str
    multiprocessors: int
    shared_bytes: int
    main_loop: str  # "wgmma" or "mma.sync"
    clock: float  # sustained under tensor-core load, in Hz
    mma_cycles: float  # that a multiprocessor spends on one m16n8k16 mma.sync
    bandwidth_share: float  # bytes a second of device memory, for each multiprocessor
    margin: float  # by which our estimate must beat cuDNN's before we take a layer

    @property
    def bandwidth(self) -> float:
        return self.bandwidth_share * self.multiprocessors

    def register_splits(self, consumers: int) -> tuple[Registers, ...]:
        """Hopper moves registers from the loader to the consumers. Their sum must be the block's at launch."""
        if self.architecture == "sm_90a":
            return _HOPPER_SPLITS[consumers]
        even = min(255, 512 // (consumers + 1) // 8 * 8)
        return (Registers(even, even),)


_HOPPER_SPLITS = {
    1: (Registers(255, 255),),
    2: (Registers(120, 192), Registers(88, 208), Registers(56, 224)),
    3: (Registers(80, 144), Registers(56, 152)),
    4: (Registers(64, 104),),
}

H100 = Gpu("sm_90a", 132, 227 * 1024, "wgmma", 1.75e9, 1.45, 3.0e12 / 132, margin=1.1)

# By compute capability. cuDNN's times are known only for the H100, hence the wide margin of the rest.
_A100 = Gpu("sm_80", 108, 163 * 1024, "mma.sync", 1.35e9, 2.0, 1.6e12 / 108, margin=2.0)
_GEFORCE = Gpu("sm_89", 128, 99 * 1024, "mma.sync", 2.2e9, 8.0, 0.9e12 / 128, margin=2.0)
_B200 = Gpu("sm_100", 148, 227 * 1024, "mma.sync", 1.6e9, 2.0, 6.5e12 / 148, margin=4.0)
_GENERATIONS = {80: _A100, 87: _A100, 90: H100, 100: _B200, 103: _B200}
OLDEST_CAPABILITY = 80


def describe_gpu(capability: int, multiprocessors: int) -> Gpu:
    """`capability` is 10 * major + minor. An unknown one gets the smallest shared memory of any."""
    known = _GENERATIONS.get(capability, _GEFORCE)
    architecture = known.architecture if known.main_loop == "wgmma" else f"sm_{capability}"
    return replace(known, architecture=architecture, multiprocessors=multiprocessors)
