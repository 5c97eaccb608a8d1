from engine.sampler import MegaBatchSampler
from engine.state import gather_adapter

from safetensors.torch import save_file
from torch.utils.data import Sampler
from transformers import Trainer


class InMegaBatches(Sampler):
    def __init__(self, batches):
        self.batches, self.set_epoch = batches, batches.set_epoch

    def __len__(self):
        return self.batches.n

    def __iter__(self):
        return (index for batch in self.batches for index in batch)


class MyTrainer(Trainer):
    def _get_train_sampler(self, dataset=None):
        size = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return InMegaBatches(MegaBatchSampler(len(self.train_dataset), size, self.args.seed))

    def save_adapter(self, folder):
        if weights := gather_adapter(self.model):
            self.model.active_peft_config.save_pretrained(folder)
            save_file(weights, f"{folder}/adapter_model.safetensors")
