"""These are the cost model's constants, which tools/calibrate.py fits to timings on an H100.

Unless its comment says otherwise, each is a time in cycles of a multiprocessor.
"""

# These are the exponents with which `overlapped` adds up units that work side by side.
OVERLAP = 3.64  # This one is for the units of a multiprocessor.
TENSOR_OVERLAP = 0.891  # This one is for the tensor cores and other instructions, which even slow each other.
MMA_SYNC_OVERLAP = 2.01  # This one takes its place in a convolution's mma.sync loop, whose MMAs count on both sides.
MEMORY_OVERLAP = 2.4  # This one is for the multiprocessors and device memory.

# These are fixed costs and latencies.
START = 11000.0  # A block takes this long to start and to end.
WORK_TILE = 36.4  # Each work tile takes this long to set up.
STATE_MERGE = 900.0  # A thread merges each state of a statistic in this time, after a work tile.
BUFFERED_RUN = 11.1  # A warp copies one run out of shared memory in this time.
HANDOVER = 237.0  # A warpgroup takes this long from a stage's last MMA to the next stage's first.
LOAD_LATENCY = 1140.0  # The first batch of a tile's loads takes this long.
BATCH_LATENCY = 1360.0  # Each further batch takes this long.
LOAD = 15.8  # Each load in a batch adds this.
COPY_LATENCY = 1430.0  # A tile takes this long by cp.async.
OPERAND_LATENCY = 252.0  # This much of an epilogue operand's latency is not hidden by the main loop.

# These are the costs of a multiprocessor's units.
TENSOR = 0.775  # The tensor cores take this for each cycle that they would take at their peak.
SHARED = 0.835  # Shared memory takes this for each 128 bytes that an MMA reads.
LINE = 0.272  # A load or a store takes this for each line of L1 or shared memory that it touches.
ISSUE = 0.758  # A scheduler takes this for each instruction of one of its warps.
PRODUCER_ISSUE = 1.14  # An instruction of a producer counts as this many.
CONSUMER_INSTRUCTION = 1.26  # A consumer's warp waits this long for each of its instructions.
PROLOGUE_INSTRUCTION = 2.35  # A producer's warp waits this long for each instruction of a prologue.

# These are the costs of L2 for each sector or line, while all multiprocessors use it.
READ_SECTOR = 0.978
READ_LINE = 0.0906
CRAMPED_LINE = 2.4  # A line that is read costs this much more when L1 is at its smallest.
WEIGHT_SECTOR = 0.324
WRITTEN_LINE = 0.418
WRITTEN_SECTOR = 0.32
PARTIAL_SECTOR = 2.5  # A sector costs this much more if the store does not fill it.

# These are the costs of device memory.
MEMORY = 0.97  # It takes this many seconds for each second at its full rate.
RUN_BYTES = 4.6  # It loses this many bytes for each separate run of output.
TORN_BYTES = 222.0  # It loses this many more if the run ends inside a sector.
BAND_BYTES = 219.0  # It loses this many more for each band of rows that ends inside a sector.
REREAD = 0.0248  # This share of repeated reads misses L2.
PACK = 0.294  # Packing takes this many cycles for each weight.

# These multiply a kernel's estimate.
SECOND_PRODUCER = 0.984  # The kernel has a second producer.
SKIPPING = 1.05  # It skips depth taps.
SEVERAL_BATCHES = 1.02  # It loads a tile in several batches, of which only the first runs ahead of the consumers.

# These are the costs of the wgrad kernel.
K_TILE = 975.0  # Each K tile takes this long beyond its MMAs.
TRANSPOSED_READ = 0.895  # Shared memory takes this for each 128 bytes that are read transposed.
MMA = 0.676  # An mma.sync takes this share of its nominal cycles.
ROWS_FROM_REGISTERS = 2.21  # The tensor cores take this for each 16 rows that wgmma reads from registers.
OWN_ROWS = 0.425  # One warpgroup waits this long for the same.
WGMMA_WAIT = 8.66  # Each wait for a batch of wgmma takes this long.
PARTIAL = 0.473  # The reduction takes this for each float of the split-K partials.
SCATTER = 6.23  # The reduction takes this for each weight that it writes.
WGRAD_PROLOGUE = 1.02  # A kernel whose prologue has expressions takes this many times as long as its parts suggest.
