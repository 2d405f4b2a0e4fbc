// This model calls the GPU's twin of `double`, and then the composite `gate`.
!v = tensor<4xf32>
func.func @main(%x: !v) -> !v {
  %0 = call @double_gpu(%x) : (!v) -> !v
  %1 = call @gate(%0) : (!v) -> !v
  return %1 : !v
}
func.func private @double_gpu(%x: !v) -> !v attributes {tf.api_implements = "double", tf.api_preferred_device = "GPU"} {
  %0 = "tf.AddN"(%x, %x) : (!v, !v) -> !v
  return %0 : !v
}
func.func private @double_cpu(%x: !v) -> !v attributes {tf.api_implements = "double", tf.api_preferred_device = "CPU"} {
  %0 = "tf.AddV2"(%x, %x) : (!v, !v) -> !v
  return %0 : !v
}
func.func private @gate(%x: !v) -> !v attributes {tf._implements = "acme.gate"} {
  %0 = "tf.Sigmoid"(%x) : (!v) -> !v
  return %0 : !v
}
