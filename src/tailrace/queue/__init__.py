"""The sample queue: rows of named fields that producers fill in and tasks take, on lease if they wish.

`import tailrace.queue as tq` stands in for `import transfer_queue as tq`. These names are its public interface.
"""

from tailrace.queue.client import Client
from tailrace.queue.compat.default import (
    address,
    close,
    get_client,
    get_metrics_endpoint,
    init,
    load_checkpoint,
    save_checkpoint,
)
from tailrace.queue.compat.kv import (
    KVBatchMeta,
    async_kv_batch_get,
    async_kv_batch_get_by_meta,
    async_kv_batch_put,
    async_kv_clear,
    async_kv_list,
    async_kv_put,
    kv_batch_get,
    kv_batch_get_by_meta,
    kv_batch_put,
    kv_clear,
    kv_list,
    kv_put,
)
from tailrace.queue.compat.loader import StreamingDataLoader, StreamingDataset
from tailrace.queue.errors import LeaseLost, RowGone, RowLost
from tailrace.queue.meta import BatchMeta
from tailrace.queue.samplers import (
    BaseSampler,
    GRPOGroupNSampler,
    RankAwareSampler,
    SeqlenBalancedSampler,
    SequentialSampler,
)
from tailrace.queue.server import Server
from tailrace.queue.storage import StorageUnit

__version__ = "0.1.11"
"""The version of TransferQueue whose interface this is. Programs compare it to find out what they may call."""

# TransferQueue's names
StorageKeyNotFoundError = RowGone
TransferQueueClient = Client

__all__ = [
    "BaseSampler",
    "BatchMeta",
    "Client",
    "GRPOGroupNSampler",
    "KVBatchMeta",
    "LeaseLost",
    "RankAwareSampler",
    "RowGone",
    "RowLost",
    "SeqlenBalancedSampler",
    "SequentialSampler",
    "Server",
    "StorageKeyNotFoundError",
    "StorageUnit",
    "StreamingDataLoader",
    "StreamingDataset",
    "address",
    "async_kv_batch_get",
    "async_kv_batch_get_by_meta",
    "async_kv_batch_put",
    "async_kv_clear",
    "async_kv_list",
    "async_kv_put",
    "close",
    "get_client",
    "get_metrics_endpoint",
    "init",
    "kv_batch_get",
    "kv_batch_get_by_meta",
    "kv_batch_put",
    "kv_clear",
    "kv_list",
    "kv_put",
    "load_checkpoint",
    "save_checkpoint",
]
