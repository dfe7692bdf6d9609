"""The cost model's constants, fitted to an H100: see tools/calibrate.py. Times are in cycles of a multiprocessor."""

# Exponents of the norms that add up the units which work side by side.
OVERLAP = 3.2
TENSOR_OVERLAP = 2.01  # of the tensor cores with other instructions
MEMORY_OVERLAP = 2.79

START = 11000.0
ITEM = 70.5
SUMMARY = 782.0  # for each channel of a thread, at the end of an item
STAGED_RUN = 6.14  # for each run that a warp copies out
HANDOVER = 176.0  # from a stage's last product to the next one's first, in one warpgroup
LOAD_LATENCY = 1200.0
BATCH_LATENCY = 1230.0  # of each further batch of loads
LOAD = 16.9  # for each load in a batch
COPY_LATENCY = 1340.0
OPERAND_LATENCY = 300.0  # what the main loop does not hide

TENSOR = 0.782  # for each cycle that the tensor cores would take at their peak
SHARED = 0.972  # for each 128 bytes that a product reads
LINE = 0.528  # for each line of L1 or shared memory that a load or a store touches
ISSUE = 0.936  # for each instruction of one of a scheduler's warps
CONSUMER_INSTRUCTION = 1.6  # as one warp sees it
PROLOGUE_INSTRUCTION = 3.0  # the same, of a warp that loads

# Of L2, while all multiprocessors ask.
READ_SECTOR = 1.27
READ_LINE = 0.111
CRAMPED_LINE = 0.705  # more, when L1 is at its smallest
WEIGHT_SECTOR = 0.3
WRITTEN_LINE = 0.674
WRITTEN_SECTOR = 0.411
PARTIAL_SECTOR = 1.88  # more, if the store does not fill it

# Of device memory.
MEMORY = 0.943  # for each second at its full rate
RUN_BYTES = 14.4  # lost for each separate run of output
TORN_BYTES = 74.8  # more, if it ends inside a sector
BAND_BYTES = 486.0  # more, for each band of rows that does
REREAD = 0.0799  # the share of repeated reads that miss L2
PACK = 0.48  # cycles for each packed weight

# The weight gradient.
BRICK = 760.0
TRANSPOSED_READ = 1.17  # for each 128 bytes
MMA = 0.665
ROWS_FROM_REGISTERS = 1.98  # of the tensor cores, for each 16 rows
OWN_ROWS = 0.515  # the same, as one warpgroup sees it
WGMMA_WAIT = 9.93
SHARE = 0.356  # for each float of the shares
SCATTER = 6.53  # for each weight that they add up to
