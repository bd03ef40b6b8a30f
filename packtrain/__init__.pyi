# In a clone, this shows type checkers the files of the root as modules of the package.
import export as export
import generate as generate
import pack_data as pack_data
import patches as patches
import serve as serve
import train as train
import train_classifier as train_classifier
import train_diffusion as train_diffusion
import train_distill as train_distill
import train_dpo as train_dpo
import train_grpo as train_grpo
import train_masked as train_masked
from packtrain.data import batches as batches
from packtrain.data import sources as sources
from packtrain.inference import decoding as decoding
from packtrain.inference import rewarding as rewarding
from packtrain.inference import sampling as sampling
from packtrain.model import losses as losses
from packtrain.model import nets as nets
from packtrain.training import evaluation as evaluation
from packtrain.training import optimization as optimization
from packtrain.training import planning as planning

__version__: str
