"""One spec for each GPU architecture. The rest of the planner reads its fields, and never tests a GPU's name."""

from dataclasses import dataclass, replace

WARP = 32
WARPGROUP = 128
SECTOR_BYTES = 32
LINE_BYTES = 128
LAUNCH_SECONDS = 2.5e-6
OLDEST_CAPABILITY = 80
_FIRST_WITH_FP8 = 89


@dataclass(frozen=True)
class Registers:
    """The registers that each thread of a block may use, by its role."""

    producer: int
    consumer: int


# These are the splits by the numbers of producers and consumers. Together they keep what the block was launched with.
_REALLOCATED_SPLITS = {
    (1, 1): (Registers(255, 255),),
    (1, 2): (Registers(120, 192), Registers(88, 208), Registers(56, 224)),
    (1, 3): (Registers(80, 144), Registers(56, 152)),
    (1, 4): (Registers(64, 104),),
    (2, 1): (Registers(128, 248),),
    (2, 2): (Registers(112, 144), Registers(96, 160), Registers(80, 176), Registers(56, 200)),
    (2, 3): (Registers(96, 96), Registers(72, 112)),
}
_EVEN_SPLITS = {roles: (Registers(*[min(255, 512 // sum(roles) // 8 * 8)] * 2),) for roles in _REALLOCATED_SPLITS}


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """What the planner knows of a GPU: its architecture's spec, and its own number of multiprocessors."""

    capability: int  # This is 10 * major + minor.
    multiprocessors: int
    shared_bytes: int  # One block may use this much shared memory.
    clock: float  # The GPU sustains this clock, in Hz, under load on its tensor cores.
    bandwidth_share: float  # Device memory moves this many bytes a second for each multiprocessor.
    mma_cycles: float  # A multiprocessor spends this many cycles on one m16n8k16 mma.sync.
    peak_mma_cycles: float  # cuDNN is taken to need this many for the same work, with the best instruction there is.
    float32_slowdown: float  # Float32 without tensor cores peaks this many times lower than TF32.
    is_calibrated: bool = False  # The cost model was fitted to this architecture. On the others, plans are timed.
    spare_registers: int = 20  # The count of a consumer's registers was fitted to Hopper, so others leave some over.
    main_loop: str = "mma.sync"  # The other one is "wgmma".
    reallocates_registers: bool = False  # With setmaxnreg, the producer gives registers to the consumers.
    target_suffix: str = ""  # wgmma and setmaxnreg need the architecture-specific target, whose name ends in "a".

    @property
    def architecture(self) -> str:
        """The target that kernels are compiled for, such as "sm_90a"."""
        return f"sm_{self.capability}{self.target_suffix}"

    @property
    def has_fp8(self) -> bool:
        return self.capability >= _FIRST_WITH_FP8

    @property
    def bandwidth(self) -> float:
        return self.bandwidth_share * self.multiprocessors

    def register_splits(self, producers: int, consumers: int) -> tuple[Registers, ...]:
        """Returns the ways to split a block's registers between its roles, with the producer's best first."""
        return (_REALLOCATED_SPLITS if self.reallocates_registers else _EVEN_SPLITS).get((producers, consumers), ())


H100 = Gpu(
    capability=90,
    multiprocessors=132,
    shared_bytes=227 * 1024,
    clock=1.75e9,
    bandwidth_share=3.0e12 / 132,
    mma_cycles=1.45,
    peak_mma_cycles=1.0,
    float32_slowdown=8,
    is_calibrated=True,
    spare_registers=0,
    main_loop="wgmma",
    reallocates_registers=True,
    target_suffix="a",
)

# These rates come from data sheets. They only choose which plans are timed, unless timing is ruled out.
_A100 = Gpu(
    capability=80,
    multiprocessors=108,
    shared_bytes=163 * 1024,
    clock=1.35e9,
    bandwidth_share=1.6e12 / 108,
    mma_cycles=2.0,
    peak_mma_cycles=2.0,
    float32_slowdown=8,
)
_GEFORCE = Gpu(
    capability=89,
    multiprocessors=128,
    shared_bytes=99 * 1024,
    clock=2.2e9,
    bandwidth_share=0.9e12 / 128,
    mma_cycles=8.0,
    peak_mma_cycles=8.0,
    float32_slowdown=1,
)
_B200 = Gpu(
    capability=100,
    multiprocessors=148,
    shared_bytes=227 * 1024,
    clock=1.6e9,
    bandwidth_share=6.5e12 / 148,
    mma_cycles=2.0,
    peak_mma_cycles=0.5,
    float32_slowdown=14,
    spare_registers=32,
)
_SPECS = {80: _A100, 86: _GEFORCE, 87: _A100, 89: _GEFORCE, 90: H100, 100: _B200, 103: _B200, 120: _GEFORCE}


def describe_gpu(capability: int, multiprocessors: int) -> Gpu:
    """Returns the spec of a GPU whose architecture `is_known`."""
    return replace(_SPECS[capability], capability=capability, multiprocessors=multiprocessors)


def describe_unknown_gpu(capability: int, multiprocessors: int, shared_bytes: int, bandwidth: float) -> Gpu:
    """Returns the spec of a GPU of which nothing is known but what its driver reports."""
    # Only the GPUs for data centres have this much shared memory, and their tensor cores run at the full rate.
    like = _A100 if shared_bytes >= _A100.shared_bytes else _GEFORCE
    reported = replace(like, shared_bytes=shared_bytes, bandwidth_share=bandwidth / multiprocessors)
    return replace(reported, capability=capability, multiprocessors=multiprocessors)


def is_known(capability: int) -> bool:
    return capability in _SPECS
