"""One short file a library. Each is a recipe that can be copied."""

BUILT_IN = {
    "feedrate": "feedrate:Feedrate",
    "feedrate-packed": "feedrate:Packed",
    "feedrate-raw": "feedrate:Raw",
    "torch": "torch:Torch",
    "torch-tv": "torch_tv:TorchvisionDecoder",
    "torchdata": "torchdata:Torchdata",
    "webdataset": "webdataset:WebDataset",
    "ffcv": "ffcv:FFCV",
    "ffcv-raw": "ffcv:Raw",
    "deeplake": "deeplake:DeepLake",
    "hub": "hub:Hub",
    "squirrel": "squirrel:Squirrel",
    "dali": "dali:DALI",
    "turboloader": "turboloader:TurboLoader",
    "turboloader-raw": "turboloader:Raw",
}
