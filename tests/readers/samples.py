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
    "fx graph": """\
graph():
    %x : [num_users=2] = placeholder[target=x]
    %fc : [num_users=1] = call_module[target=fc](args = (%x,), kwargs = {})
    %add : [num_users=1] = call_function[target=operator.add](args = (%fc, %x), kwargs = {})
    return add""",
    "fx code": """\
class Net(torch.nn.Module):
    def forward(self, p_w: "f32[3]", x: "f32[2, 3]"):
        # File: /src/net.py:7 in forward, code: return (x * self.w).mean()
        mul: "f32[2, 3]" = torch.ops.aten.mul.Tensor(x, p_w);  x = p_w = None
        mean: "f32[]" = torch.ops.aten.mean.default(mul);  mul = None
        return (mean,)""",
    "anomaly": """\
Warning: Error detected in PowBackward0. Traceback of forward call that caused the error:
  File "/src/net.py", line 7, in forward
    return x**0.5
Traceback (most recent call last):
  File "/src/train.py", line 30, in <module>
    loss.backward()
RuntimeError: Function 'PowBackward0' returned nan values in its 0th output.""",
    "norms": "".join(
        f"step {step} | h.{layer}.weight: grad_norm=0.{step}{layer}\n"
        for step in (1, 2)
        for layer in range(3)
    ),
    "torchinfo": """\
====================================================
Layer (type:depth-idx)     Output Shape      Param #
====================================================
Net                        [1, 2]            --
├─Sequential: 1-1          [1, 8]            --
│    └─Linear: 2-1         [1, 8]            40
│    └─Linear: 2-2         [1, 8]            72
├─Linear: 1-2              [1, 2]            18
====================================================
Total params: 130""",
    "listing": "(1, 2)\nAddmmBackward0\nAccumulateGrad\nfc.bias\n(2)\nTBackward0\n"
    "AccumulateGrad\nfc.weight\n(2, 4)",
}
