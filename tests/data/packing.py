from tfx_convoy.config.data_files import DataFile
from tfx_convoy.data.packing.orders import PackOrder


def order_for(url, run_dir, cache=None, wanted=None):
    (file,) = DataFile.matching(str(url))
    place = {"run_dir": str(run_dir), "term": None, "folder": "data/train/00000"}
    return PackOrder(
        file=file, wanted=wanted or {}, mix_key=0, cache_dir=cache and str(cache), **place
    )
