// opt-tool format 1
builtin.module attributes {onnx.graph_name = "control_flow"} {
  func.func @main_graph(%0: tensor<1x1x?x1x1x1x1x9xf32> {onnx.name = "x", onnx.dim_params = "0:N", barracuda.slots = "NC"}, %1: tensor<1x1x1x1x1x1x1x1xi1> {onnx.name = "flag", barracuda.slots = ""}, %2: tensor<1x1x1x1x1x1x1x1xi64> {onnx.name = "trip_count", barracuda.slots = ""}) -> (tensor<1x1x?x1x1x1x1x1xf32> {onnx.name = "y", onnx.dim_params = "0:N", barracuda.slots = "N"}) attributes {layout.optimal = true} {
    %3 = barracuda.to_onnx %1 slots=_ : tensor<i1> loc("selected")
    %4 = "onnx.If"(%3) ({
      %5 = barracuda.constant #onnx.stored<"control_flow_barracuda.mlir.e8f8d416.weights", 64, 0xE27082CB> : tensor<1x1x9x1x1x1x1x9xf32>
      %6 = barracuda.dense %0, %5 : tensor<1x1x?x1x1x1x1x9xf32> loc(""("a"))
      %7 = barracuda.to_onnx %6 slots=NC : tensor<?x9xf32> loc("a")
      onnx.Yield %7 : tensor<?x9xf32>
    }, {
      %8 = barracuda.neg %0 : tensor<1x1x?x1x1x1x1x9xf32> loc(""("b"))
      %9 = barracuda.to_onnx %8 slots=NC : tensor<?x9xf32> loc("b")
      onnx.Yield %9 : tensor<?x9xf32>
    }) : (tensor<i1>) -> tensor<?x9xf32> loc(""("selected"))
    %10 = barracuda.to_onnx %2 slots=_ : tensor<i64> loc("state")
    %11 = "onnx.NoValue"() <{value}> : () -> none
    %12 = "onnx.Loop"(%10, %11, %4) ({
    ^bb0(%13: tensor<i64>, %14: tensor<i1>, %15: tensor<?x9xf32>):
      %16 = barracuda.from_onnx %15 slots=NC : tensor<1x1x?x1x1x1x1x9xf32> loc("projected")
      %17 = barracuda.constant #onnx.stored<"control_flow_barracuda.mlir.e8f8d416.weights", 448, 0x03C88A0D> : tensor<1x1x9x1x1x1x1x9xf32>
      %18 = barracuda.dense %16, %17 activation=sin : tensor<1x1x?x1x1x1x1x9xf32> loc("projected"("h_out"))
      %19 = barracuda.to_onnx %18 slots=NC : tensor<?x9xf32> loc("h_out")
      onnx.Yield %14, %19 : tensor<i1>, tensor<?x9xf32>
    }) : (tensor<i64>, none, tensor<?x9xf32>) -> tensor<?x9xf32> loc(""("state"))
    %20 = barracuda.from_onnx %12 slots=NC : tensor<1x1x?x1x1x1x1x9xf32> loc("y")
    %21 = barracuda.reduce_sum %20 axes=C : tensor<1x1x?x1x1x1x1x1xf32> loc(""("y"))
    onnx.Return %21 : tensor<1x1x?x1x1x1x1x1xf32>
  }
  "onnx.EntryPoint"() <{func = @main_graph}> : () -> ()
}
