// Dynamic sizes, a constant, a scalar argument, an epilogue function, a generic kernel and two
// results: y = scale * abs(x * weights), and the sum of each row of y.
func.func @layer(%x: tensor<?x4xf32>, %scale: f32) -> (tensor<?x3xf32>, tensor<?xf32>) {
  %weights = arith.constant dense<[[1., 2., 3.], [4., 5., 6.], [7., 8., 9.], [10., 11., 12.]]> : tensor<4x3xf32>
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x4xf32>
  %zeros = tensor.splat %zero[%rows] : tensor<?x3xf32>
  %product = linalg.matmul ins(%x, %weights : tensor<?x4xf32>, tensor<4x3xf32>) outs(%zeros : tensor<?x3xf32>) -> tensor<?x3xf32>
  %magnitudes = math.absf %product : tensor<?x3xf32>
  %scales = tensor.splat %scale[%rows] : tensor<?x3xf32>
  %y = arith.mulf %magnitudes, %scales : tensor<?x3xf32>
  %init = tensor.splat %zero[%rows] : tensor<?xf32>
  %sums = linalg.reduce { arith.addf } ins(%y : tensor<?x3xf32>) outs(%init : tensor<?xf32>) dimensions = [1]
  return %y, %sums : tensor<?x3xf32>, tensor<?xf32>
}
