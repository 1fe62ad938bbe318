"""Every threshold at which a linear solve changes its method, each with its reason.

None of them affects an answer, which is certified whatever the method. They were timed on a CPU.
"""

NEAR_ONE = 5e-6
"""With 1 − γ under this, the rounding of a float64 residual exceeds the residual to be proved."""

TINY = 16
"""Up to this many states, elimination written out in vector operations beats a call of LAPACK."""
TINY_IN_A_BATCH = 32
"""The same in a batch of at least `LONG_BATCH`, whose vector operations are longer."""
LONG_BATCH = 32
"""A shorter batch is eliminated in a loop, which XLA compiles into a single kernel."""

ITERATE_FROM = 256
"""From this many states, one LU costs more than the backups that a well-mixed chain needs."""
ITERATE_WARM_FROM = 128
"""The same where a guess or a loose tolerance halves the number of backups."""
DENSE_WORKSPACE_STATES = 1024
"""Up to this many states, a sparse chain may be factored as a dense matrix, of 8 MB."""
SPARSE_LU_FROM = 512
"""From this many states, a sparse LU repays the cost of calling SciPy."""
PAIR_LU_UP_TO = 640
"""Up to this many states one LU does not fill two cores, so two are factored at once."""

DENSE_LU_PRODUCTS = 0.2
"""A dense LU takes as long as this many matrix-vector products for each state."""
SPARSE_LU_VISITS = 1500
"""The sparse LU of a mesh takes as long as visiting this many transitions for each state."""
SCATTER_COST = 2
"""A transposed sparse product scatters, which takes this many times as long as gathering."""
FEW_SOURCES = 0.01
"""With rewards in under this share of a mesh's states, its values span many orders of magnitude."""
SPARSE_BACKUPS = 150
"""A sparse chain that needs more backups than this is solved sooner by BiCGSTAB."""
HANDOVER_WORK = 2**19
"""Starting the next solver takes as long as visiting this many transitions, whatever the size."""
FEWEST_BACKUPS = 25
"""No chain is solved in fewer, so a smaller budget is not worth starting."""
SOLVES_PER_PRODUCT = 8
"""A matrix product with this many columns takes twice as long as with one."""

ELIMINATION_WORK = 400
"""Scalar elimination does about this many steps in the time that a sparse LU takes for a state."""
ELIMINATION_GRACE = 500
"""The states' worth of work that it may be ahead of that, which is what calling SciPy costs."""
SPARE_FILL = 2**16
"""The entries by which its factors may outgrow the matrix."""

FULL_BASIS_GAMMAS = 40
"""A Hessenberg reduction takes about as long as this many LU factorisations."""
SHARED_BASIS_STATES = 1600
"""A Krylov basis repays its set-up once the gammas times the states reach this."""
SERIES_FROM = 128
"""From this many states, a term of a power series is cheap enough beside an LU."""
SPARSE_SERIES_TERMS = 64
"""Each γ that a sparse series has yet to certify would cost at least this many products alone."""

SHARED_PRODUCT_STATES = 4096
"""Policies times states from which one matrix product with all of P beats mixing each chain."""
SHARED_PRODUCT_ACTIONS = 16, 6
"""The most actions for which it does, while P fits the cache and once it does not."""

CACHE_ENTRIES = 2**17
"""The floats that fit a core's own cache. A CPU takes a batch in pieces of this size."""
SMALL_KERNEL = 2**18
"""Up to this many entries, XLA leaves most of the work on a model to one core."""
THREAD_WORK = 2**17
"""The entries that a piece of a batch must visit, to repay handing it to a thread."""
WORKSPACE_ENTRIES = 2**25
"""The floats that a piece of a batch may take on an accelerator, or for one shared matrix."""
KEPT_FACTOR_ENTRIES = 2**21
"""The most entries of dense factors that a solve keeps for its derivative: 16 MB."""


def fewest_for_a_core(num_states: int, work: int) -> int:
    """The shortest piece of a batch that is worth a thread, if a member visits `work` entries."""
    return max(THREAD_WORK // max(work, 1), LONG_BATCH if num_states <= TINY_IN_A_BATCH else 1)
