"""These are the cost model's constants, which tools/calibrate.py fits to timings on an H100.

Unless its comment says otherwise, each is a time in cycles of a multiprocessor.
"""

# These are the exponents with which `overlapped` adds up units that work side by side.
OVERLAP = 3.2  # This one is for the units of a multiprocessor.
TENSOR_OVERLAP = 2.01  # This one is for the tensor cores and other instructions.
MEMORY_OVERLAP = 2.79  # This one is for the multiprocessors and device memory.

# These are fixed costs and latencies.
START = 11000.0  # A block takes this long to start and to end.
WORK_TILE = 70.5  # Each work tile takes this long to set up.
STATE_MERGE = 782.0  # A thread merges each state of a statistic in this time, after a work tile.
BUFFERED_RUN = 6.14  # A warp copies one run out of shared memory in this time.
HANDOVER = 176.0  # A warpgroup takes this long from a stage's last MMA to the next stage's first.
LOAD_LATENCY = 1200.0  # The first batch of a tile's loads takes this long.
BATCH_LATENCY = 1230.0  # Each further batch takes this long.
LOAD = 16.9  # Each load in a batch adds this.
COPY_LATENCY = 1340.0  # A tile takes this long by cp.async.
OPERAND_LATENCY = 300.0  # This much of an epilogue operand's latency is not hidden by the main loop.

# These are the costs of a multiprocessor's units.
TENSOR = 0.782  # The tensor cores take this for each cycle that they would take at their peak.
SHARED = 0.972  # Shared memory takes this for each 128 bytes that an MMA reads.
LINE = 0.528  # A load or a store takes this for each line of L1 or shared memory that it touches.
ISSUE = 0.936  # A scheduler takes this for each instruction of one of its warps.
CONSUMER_INSTRUCTION = 1.6  # A consumer's warp waits this long for each of its instructions.
PROLOGUE_INSTRUCTION = 3.0  # A producer's warp waits this long for each instruction of a prologue.

# These are the costs of L2 for each sector or line, while all multiprocessors use it.
READ_SECTOR = 1.27
READ_LINE = 0.111
CRAMPED_LINE = 0.705  # A line that is read costs this much more when L1 is at its smallest.
WEIGHT_SECTOR = 0.3
WRITTEN_LINE = 0.674
WRITTEN_SECTOR = 0.411
PARTIAL_SECTOR = 1.88  # A sector costs this much more if the store does not fill it.

# These are the costs of device memory.
MEMORY = 0.943  # It takes this many seconds for each second at its full rate.
RUN_BYTES = 14.4  # It loses this many bytes for each separate run of output.
TORN_BYTES = 74.8  # It loses this many more if the run ends inside a sector.
BAND_BYTES = 486.0  # It loses this many more for each band of rows that ends inside a sector.
REREAD = 0.0799  # This share of repeated reads misses L2.
PACK = 0.48  # Packing takes this many cycles for each weight.

# No timing of a kernel that skips taps has been fitted yet. Its estimate is multiplied by this, so that it must gain.
SKIPPING = 1.15

# These are the costs of the wgrad kernel.
K_TILE = 760.0  # Each K tile takes this long beyond its MMAs.
TRANSPOSED_READ = 1.17  # Shared memory takes this for each 128 bytes that are read transposed.
MMA = 0.665  # An mma.sync takes this share of its nominal cycles.
ROWS_FROM_REGISTERS = 1.98  # The tensor cores take this for each 16 rows that wgmma reads from registers.
OWN_ROWS = 0.515  # One warpgroup waits this long for the same.
WGMMA_WAIT = 9.93  # Each wait for a batch of wgmma takes this long.
PARTIAL = 0.356  # The reduction takes this for each float of the split-K partials.
SCATTER = 6.53  # The reduction takes this for each weight that it writes.
WGRAD_PROLOGUE = 1.07  # A kernel whose prologue has expressions takes this many times as long as its parts suggest.
