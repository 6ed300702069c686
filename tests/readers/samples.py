"""A small clean file of each text format."""

import dotgrad
from tests.nets import residual_cnn, torchviz_dot

SAMPLES = {
    "torchviz": torchviz_dot(residual_cnn([1])),
    "dot": 'digraph {\n1 -> 2\n2 -> 3\n3 -> 4\n2 [label="a\nb"]\n}',
    "json": dotgrad.render(residual_cnn([1]), "json").decode(),
    "torchscript": """\
graph(%x : Float(2, 3)):
  %1 : Tensor = aten::cos(%x), scope: Net/Block[a]/Wave[act] # net.py:7:0
  %2 : Tensor = aten::mul(%x, %1)
  return (%2)""",
    "hook records": """\
Inside Linear backward
grad_input size: torch.Size([8, 32])
grad_output size: torch.Size([8, 10])
grad_input norm: tensor(1.00000e-10 *
       1.3390, device='cuda:0')
Inside Conv2d backward
grad_output size: torch.Size([8, 32])
grad_input norm: 0.25""",
    "hook lines": """\
fc3 | grad_output norm: 1.0 | grad_output shape: (8, 10)
fc2 | grad_output norm: 2e-5 | grad_output shape: (8, 32)
fc1 | grad_output norm: 1e-9 | grad_output shape: (8, 32)""",
    "tree": """\
<AddBackward0 object at 0x10>
  <MulBackward0 object at 0x20>
    <AccumulateGrad object at 0x10>
  <AccumulateGrad object at 0x20>""",
    "drawn tree": """\
AddBackward0
|-- MulBackward0
|   |-- SinBackward0
|   |   `-- AccumulateGrad
|   `-- AccumulateGrad
`-- AccumulateGrad""",
    "modules": """\
Net(
  (stem): Conv2d(3, 8, kernel_size=(3, 3))
  (body): Sequential(
    (0): Linear(in_features=8, out_features=8, bias=True)
    (1): ReLU()
  )
)""",
    "listing": "(1, 2)\nAddmmBackward0\nAccumulateGrad\nfc.bias\n(2)\nTBackward0\n"
    "AccumulateGrad\nfc.weight\n(2, 4)",
}
