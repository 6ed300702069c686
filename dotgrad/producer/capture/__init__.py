"""Recording a forward pass: its autograd graph, and the module and line of each op."""
