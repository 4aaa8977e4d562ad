"""IR text that has every op of the tile stage, as the printer would write it."""

SAMPLE = r"""tegula 1 tile
kernel "every \"op\"\n" {num_warps=8, persistent=true, maxnreg=128}
parameter %x : *f32 {divisor=16, group=1}
parameter %lock : *i32
parameter %n : i32 {equals=1}
%zero = constant {value=0} : i32
%true = constant {value=1} : i1
%nan = constant {value=nan} : f32[4x6]
%low = constant {value=-inf} : f32[4x4]
%tiny = constant {value=-1e-300} : f64
%pid = program_id {axis=0} : i32 @1
%count = num_programs {axis=2} : i32 @0
%row = arange : i32[24]
%grid = reshape %row : i32[4x6]
%hinted = hint %grid {kind="multiple_of", values=[1, 2]} : i32[4x6]
%base = broadcast %x : *f32[4x6]
%p = offset %base, %hinted : *f32[4x6]
%mask = compare %grid, %grid {predicate="le"} : i1[4x6]
%a = load %p, %mask, %nan {cache=".cg", volatile=true} : f32[4x6]
%b = transpose %a {order=[1, 0]} : f32[6x4]
%c = dot %a, %b, %low {precision="tf32"} : f32[4x4]
%cut = slice %c {starts=[3, 0], steps=[-1, 2]} : f32[4x2]
%a.1 = concat %c, %cut {axis=1} : f32[4x6]
%0 = gather %a.1, %grid {axis=1} : f32[4x6]
%1 = math %0, %a, %a {function="fma"} : f32[4x6]
%2 = select %mask, %1, %a : f32[4x6]
%half = cast %2 {rounding="zero"} : bf16[4x6]
%bits = bitcast %half : u16[4x6]
%3 = and %bits, %bits : u16[4x6]
%4 = or %3, %bits : u16[4x6]
%5 = xor %4, %bits : u16[4x6]
%6 = shl %5, %bits : u16[4x6]
%7 = shr %6, %bits : u16[4x6]
%most, %at = reduce %a, %grid {axis=0} : f32[6], i32[6]
region(%u : f32, %i : i32, %v : f32, %j : i32)
  %w = max %u, %v {propagate_nan=true} : f32
  %k = min %i, %j : i32
yield %w, %k
%sums = scan %a {reverse=true, axis=1} : f32[4x6]
region(%s : f32, %t : f32)
  %8 = add %s, %t : f32
yield %8
store %p, %mask, %sums {eviction="evict_last"}
%tile = block_load %x, %n, %n, %zero {padding="nan"} : f32[5]
block_store %x, %n, %n, %pid, %tile
%pixels = window_load %x, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n : f32[4x6]
window_store %x, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %pixels
%total = for %zero, %count, %n, %zero {num_stages=2} : i32
region(%step : i32, %sum : i32)
  %next = if %true : i32
  region()
    %9 = sub %sum, %step : i32
    %10 = mul %9, %9 : i32
  yield %10
  region()
    %11 = div %sum, %step : i32
    %12 = rem %11, %n : i32
  yield %12
yield %next
while
region()
  %old = compare_exchange %lock, %zero, %n {order="acquire"} : i32
  %taken = compare %old, %zero {predicate="ne"} : i1
yield %taken
region()
  barrier
yield
%13 = atomic %lock, %true, %zero {kind="exchange", scope="sys"} : i32
%14 = inline_asm %row {text="mov.b32 $0, $1; # \\", constraints="=r,r", pack=1} : i32[24]
assume %true
%trips = trips %n, %zero, %n, %n : i32
assert %mask {message="caf\u00e9 {}"}
print %total, %tiny {hex=true, text="%d, # "}
location 0 {file="a b.py", line=7, column=4, end_column=9, function="f", text="    g(\"x\")"}
location 1 {file="library.py", line=2, function="g", caller=0, library=true}
"""
