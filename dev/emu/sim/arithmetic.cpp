// The instructions that go from registers to registers. The approximate ones, such as ex2.approx, are as
// exact here as the C library is.
#include <cuda_fp16.h>
#include <fenv.h>

#include <cmath>

#include "dev/emu/sim/decode.h"
#include "dev/emu/twins.h"

namespace sim {

typedef uint64_t u64;
typedef int64_t s64;

#define BITS(...) EACH(u64, (u64)(__VA_ARGS__))

static Lanewise then(const Lanewise &first, const Lanewise &second) {
    return [=](const Row &a, const Row &b, const Row &c) { return second(first(a, b, c), b, c); };
}

// function(before(a), before(b), before(c))
static Lanewise on_each(const Lanewise &before, const Lanewise &function) {
    return [=](const Row &a, const Row &b, const Row &c) {
        return function(before(a, a, a), before(b, b, b), before(c, c, c));
    };
}

// ---------------------------------------------------------------------------------------------------------
// Floats

// `mode` is a position among rn, rz, rm and rp.
static Lanewise rounding(int mode, const Lanewise &function) {
    if (mode <= 0) return function;
    return [=](const Row &a, const Row &b, const Row &c) {
        fesetround(mode == 1 ? FE_TOWARDZERO : mode == 2 ? FE_DOWNWARD : FE_UPWARD);
        Row d = function(a, b, c);
        fesetround(FE_TONEAREST);
        return d;
    };
}

// .ftz: a subnormal becomes a zero of the same sign.
static Lanewise flush(Type type) {
    u64 sign = (u64)1 << (type.bits - 1);
    u64 exponent = type.bits == 64 ? (u64)0x7FF << 52 : type.bits == 32 ? 0x7F800000 : 0x7C00;
    return BITS(a & exponent ? a : a & sign);
}

Lanewise flushing(Type type, const Lanewise &function) {
    return then(on_each(flush(type), function), flush(type));
}

static Lanewise to_double(Type type) {
    if (type.family == Type::F16) return EACH(u64, (double)__half2float(__ushort_as_half((uint16_t)a)));
    if (type.family == Type::BF16) return EACH(u64, (double)__uint_as_float((uint32_t)a << 16));
    return type.bits == 32 ? EACH(float, (double)a) : BITS(a);
}

static Lanewise from_double(Type type) {
    if (type.family == Type::F16) return EACH(double, __half_as_ushort(__double2half(a)));
    if (type.family == Type::BF16) return EACH(double, __bfloat16_as_ushort(__double2bfloat16(a)));
    return type.bits == 32 ? EACH(double, (float)a) : BITS(a);
}

// .sat clamps to [0, 1] and makes NaN 0. .relu clamps below, and keeps NaN.
template <typename T>
static Lanewise clamped(Instruction &in, const Lanewise &function) {
    if (in.take("sat")) return then(function, EACH(T, a > 0 ? std::min<T>(a, 1) : 0));
    return in.take("relu") ? then(function, EACH(T, a <= 0 ? 0 : a)) : function;
}

// min and max pass over a NaN, and put -0 below 0.
template <typename T>
static Lanewise float_operation(Instruction &in, string_view name) {
    static const std::map<string_view, Lanewise> operations = {
        {"add", EACH(T, a + b)},
        {"sub", EACH(T, a - b)},
        {"mul", EACH(T, a * b)},
        {"div", EACH(T, a / b)},
        {"fma", EACH(T, std::fma(a, b, c))},
        {"mad", EACH(T, std::fma(a, b, c))},
        {"neg", EACH(T, -a)},
        {"abs", EACH(T, std::abs(a))},
        {"copysign", EACH(T, std::copysign(b, a))},
        {"min", EACH(T, (b != b) | (a < b) | ((a == b) & (std::copysign((T)1, a) < 0)) ? a : b)},
        {"max", EACH(T, (b != b) | (a > b) | ((a == b) & (std::copysign((T)1, a) > 0)) ? a : b)},
        {"rcp", EACH(T, 1 / a)},
        {"sqrt", EACH(T, std::sqrt(a))},
        {"rsqrt", EACH(T, 1 / std::sqrt(a))},
        {"ex2", EACH(T, std::exp2(a))},
        {"lg2", EACH(T, std::log2(a))},
        {"sin", EACH(T, std::sin(a))},
        {"cos", EACH(T, std::cos(a))},
        {"tanh", EACH(T, std::tanh(a))},
    };
    if (!operations.count(name)) in.refuse("its name or type");
    if (in.take_one_of({"approx", "full"}) == 0 && name == "div") {
        return EACH(T, std::abs(b) > (T)0x1p126 ? a * std::copysign((T)0, b) : a / b);  // 1 / b underflows
    }
    return clamped<T>(in, rounding(in.take_one_of({"rn", "rz", "rm", "rp"}), operations.at(name)));
}

// The low half of a register, and then the high half.
static Lanewise on_both_halves(const Lanewise &function) {
    Lanewise high = on_each(BITS(a >> 16), function), join = BITS((a & 0xFFFF) | b << 16);
    return
        [=](const Row &a, const Row &b, const Row &c) { return join(function(a, b, c), high(a, b, c), c); };
}

// ---------------------------------------------------------------------------------------------------------
// Integers

static u64 high_product(Type type, u64 a, u64 b) {
    if (type.bits < 64) return type.extend(a) * type.extend(b) >> type.bits;
    return type.family == Type::SIGNED ? (__int128)(s64)a * (s64)b >> 64 : (unsigned __int128)a * b >> 64;
}

// PTX leaves the result of a division by 0 to the machine. It is all ones here.
static u64 divide(Type type, u64 a, u64 b) {
    a = type.extend(a), b = type.extend(b);
    if (b == 0) return ~(u64)0;
    return type.family != Type::SIGNED ? a / b : (s64)b == -1 ? -a : (s64)a / (s64)b;
}

// A key whose signed order is the type's order.
static s64 order(Type type, u64 a) {
    return (s64)(a << (64 - type.bits) ^ (u64)(type.family != Type::SIGNED) << 63);
}

static u64 shift_right(Type type, u64 a, uint32_t count) {
    a = type.extend(a);
    return type.family == Type::SIGNED ? (s64)a >> std::min(count, 63u) : count > 63 ? 0 : a >> count;
}

static u64 low_bits(u64 count) {
    return count > 63 ? ~(u64)0 : ((u64)1 << count) - 1;
}

static u64 reverse_bits(u64 a, int bits) {
    u64 reversed = 0;
    for (int bit = 0; bit < bits; bit++) reversed = reversed << 1 | (a >> bit & 1);
    return reversed;
}

// bfind: the position of the highest bit that differs from the sign, or -1.
static int highest_bit(Type type, u64 a) {
    a = type.extend(a);
    if (type.family == Type::SIGNED && (s64)a < 0) a = ~a;
    return a ? 63 - __builtin_clzll(a) : -1;
}

// bfe: `length` bits from `position`, extended by the last of them if the type is signed.
static u64 extract_field(Type type, u64 a, uint8_t position, uint8_t length) {
    if (length == 0) return 0;
    return Type{type.family, std::min<int>(length, 64)}.extend(shift_right(type, a, position));
}

// prmt: each digit of c picks one of the bytes of b and a, or with its high bit that byte's sign.
static u64 permute(u64 a, u64 b, u64 c) {
    u64 bytes = b << 32 | (uint32_t)a, d = 0;
    for (int i = 0; i < 4; i++, c >>= 4) {
        uint8_t byte = bytes >> (c & 7) * 8;
        d |= (u64)(uint8_t)(c & 8 ? (int8_t)byte >> 7 : byte) << 8 * i;
    }
    return d;
}

// shf: shifts the 64 bits whose high half is b, and keeps the half that it shifts into.
static Lanewise funnel_shift(bool left, bool wrap) {
    auto shift = [=](u64 both, uint32_t count) {
        count = wrap ? count & 31 : std::min(count, 32u);
        return left ? both << count >> 32 : both >> count;
    };
    return BITS(shift(b << 32 | (uint32_t)a, c));
}

// lop3: bit 4a + 2b + c of the table.
static u64 look_up(u64 table, u64 a, u64 b, u64 c) {
    u64 d = 0;
    for (int i = 0; i < 8; i++)
        d |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
    return d;
}

static Lanewise integer_operation(Instruction &in, string_view name, Type type) {
    u64 table = name == "lop3" ? in.immediate(4) : 0;
    if (name == "add") return BITS(a + b);
    if (name == "sub") return BITS(a - b);
    if (name == "neg") return BITS(-a);
    if (name == "abs") return BITS(order(type, a) < 0 ? -a : a);
    if (name == "min") return BITS(order(type, a) < order(type, b) ? a : b);
    if (name == "max") return BITS(order(type, a) > order(type, b) ? a : b);
    if (name == "mul" && in.take("lo")) return BITS(a * b);
    if (name == "mul" && in.take("hi")) return BITS(high_product(type, a, b));
    if (name == "mul" && in.take("wide")) return BITS(type.extend(a) * type.extend(b));
    if (name == "mad" && in.take("lo")) return BITS(a * b + c);
    if (name == "mad" && in.take("hi")) return BITS(high_product(type, a, b) + c);
    if (name == "mad" && in.take("wide")) return BITS(type.extend(a) * type.extend(b) + c);
    if (name == "div") return BITS(divide(type, a, b));
    if (name == "rem") return BITS(a - divide(type, a, b) * b);
    if (name == "and") return BITS(a & b);
    if (name == "or") return BITS(a | b);
    if (name == "xor") return BITS(a ^ b);
    if (name == "not") return BITS(~a);
    if (name == "shl") return BITS((uint32_t)b > 63 ? 0 : a << (b & 63));
    if (name == "shr") return BITS(shift_right(type, a, b));
    if (name == "popc") return BITS(__builtin_popcountll(type.extend(a)));
    if (name == "clz") return BITS(type.bits - 1 - highest_bit(type, a));
    if (name == "brev") return BITS(reverse_bits(a, type.bits));
    if (name == "bfe") return BITS(extract_field(type, a, b, c));
    if (name == "mul24" && in.take("lo"))
        return BITS(Type{type.family, 24}.extend(a) * Type{type.family, 24}.extend(b));
    if (name == "bmsk" && in.take("clamp"))
        return BITS((uint32_t)a > 31 ? 0 : low_bits((uint32_t)b) << (a & 31));
    if (name == "shf")
        return funnel_shift(in.take_one_of({"l", "r"}) == 0, in.take_one_of({"wrap", "clamp"}) == 0);
    if (name == "lop3") return BITS(look_up(table, a, b, c));
    if (name == "prmt") return BITS(permute(a, b, c));
    if (name == "bfind" && !in.take("shiftamt")) return BITS(highest_bit(type, a));
    if (name == "bfind") return then(BITS(highest_bit(type, a)), BITS((s64)a < 0 ? a : type.bits - 1 - a));
    in.refuse("its name or type");
}

static Lanewise operation(Instruction &in, string_view name, Type type) {
    if (name == "selp") return BITS(c & 1 ? a : b);
    if (!type.is_float()) return integer_operation(in, name, type);
    Lanewise function =
        type.bits == 32 ? float_operation<float>(in, name) : float_operation<double>(in, name);
    if (type.is_half()) function = then(on_each(to_double(type), function), from_double(type));
    if (type.family != Type::BF16 && in.take("ftz")) function = flushing(type, function);
    return type.count == 2 ? on_both_halves(function) : function;
}

Lanewise take_reduction(Instruction &in, Type type) {
    for (string_view name : {"add", "min", "max", "and", "or", "xor"}) {
        if (in.take(name)) return operation(in, name, type);
    }
    in.refuse("its operation");
}

// add.cc, subc, madc.hi.cc and their kind, which chain through the carry flag: a register of its own here.
static void with_carry(Instruction &in, Type type, bool carry_in, bool carry_out) {
    int a = in[1], b = in[2], carry = carry_in ? CARRY : constant(0);
    if (in.name.substr(0, 3) == "mad")
        a = in.compute(new_register(), integer_operation(in, "mul", type), a, b), b = in[3];
    __int128 sign = in.name.substr(0, 3) == "sub" ? -1 : 1;
    u64 mask = low_bits(type.bits);
    auto total = [=](u64 x, u64 y, u64 z) { return (x & mask) + sign * (y & mask) + sign * (z & 1); };
    int low = in.compute(new_register(), BITS(total(a, b, c)), a, b, carry);
    if (carry_out) in.compute(CARRY, BITS(total(a, b, c) >> type.bits), a, b, carry);
    in.compute(in[0], BITS(a), low);
}

static void bfi(Instruction &in) {
    in.take_type();
    int mask = in.compute(new_register(), BITS((uint8_t)a > 63 ? 0 : low_bits((uint8_t)b) << (a & 63)), in[3],
                          in[4]);
    int field = in.compute(new_register(), BITS(a << (b & 63)), in[1], in[3]);
    in.compute(in[0], BITS((a & c) | (b & ~c)), field, in[2], mask);
}

// ---------------------------------------------------------------------------------------------------------
// Comparing, moving and converting

template <typename T>
static u64 compare(T a, T b, u64 wanted) {
    return ((a < b ? 1 : a == b ? 2 : a > b ? 4 : 8) & wanted) != 0;
}

// A comparison is the set of the outcomes that satisfy it: 1 less, 2 equal, 4 greater, 8 unordered.
static Lanewise comparison(Instruction &in, Type type) {
    u64 wanted = 1 + in.take_one_of({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu",
                                     "gtu", "neu", "geu"});
    if (!wanted) wanted = 1 + in.take_one_of({"lo", "", "ls", "hi", "", "hs"});
    if (!wanted) in.refuse("its comparison");
    if (!type.is_float()) return BITS(compare(order(type, a), order(type, b), wanted));
    Lanewise function =
        type.bits == 32 ? EACH(float, compare(a, b, wanted)) : EACH(double, compare(a, b, wanted));
    if (type.is_half()) function = on_each(to_double(type), function);
    return in.take("ftz") ? on_each(flush(type), function) : function;
}

static void setp(Instruction &in) {
    Type type = in.take_type();
    if (type.count > 1 || in.operands[0].registers.size() > 1) in.refuse("its second result");
    in.compute(in[0], comparison(in, type), in[1], in[2]);
}

// As setp, but it gives a number: 1.0, or in an integer all ones.
static void set(Instruction &in) {
    Type to = in.take_type(), from = in.take_type();
    u64 yes = to.is_float() ? from_double(to)({{emu::reinterpret_bits<u64>(1.0)}}, {}, {})[0] : ~(u64)0;
    Lanewise function = then(comparison(in, from), BITS(a ? yes : 0));
    in.compute(in[0], from.count == 2 ? on_both_halves(function) : function, in[1], in[2]);
}

// It also packs a vector into a register, or unpacks one.
static void mov(Instruction &in) {
    const vector<int> &to = in.operands[0].registers, &from = in.operands[1].registers;
    size_t width = in.take_type().bits / std::max(to.size(), from.size());
    u64 mask = low_bits(width);
    if (to.size() == from.size()) in.compute(to[0], BITS(a), from[0]);
    for (size_t i = 0; to.size() > 1 && i < to.size(); i++) in.compute(to[i], BITS(a >> i * width), from[0]);
    for (size_t i = 1; i < from.size(); i++) {
        u64 below = low_bits(i * width);
        in.compute(to[0], BITS((a & below) | (b & mask) << i * width), i == 1 ? from[0] : to[0], from[i]);
    }
}

// It saturates. NaN gives 0, or the sign bit if either type has 64 bits.
static u64 to_integer(Type to, Type from, double a) {
    bool is_signed = to.family == Type::SIGNED;
    double limit = ldexp(1, to.bits - is_signed);
    if (a != a) return to.bits == 64 || from.bits == 64 ? to.extend((u64)1 << (to.bits - 1)) : 0;
    if (a >= limit) return low_bits(to.bits - is_signed);
    return is_signed ? (s64)std::max(a, -limit) : (u64)std::max(a, 0.0);
}

static Lanewise conversion(Instruction &in, Type to, Type from) {
    if (!from.is_float() && !to.is_float()) {
        if (!in.take("sat")) return BITS(to.extend(from.extend(a)));
        __int128 most = low_bits(to.bits - (to.family == Type::SIGNED));
        __int128 least = to.family == Type::SIGNED ? -most - 1 : 0;
        bool is_signed = from.family == Type::SIGNED;
        return then(BITS(from.extend(a)), BITS(std::clamp(is_signed ? (__int128)(s64)a : a, least, most)));
    }
    if (to.family == Type::TF32) {
        if (!in.take("rna")) in.refuse("its rounding");
        return EACH(float, (a != a ? 0x7FFFFFFF : __float_as_uint(a) + 0x1000) & ~0x1FFFu);
    }
    int mode = to.is_half() ? in.take_one_of({"rn"}) : in.take_one_of({"rn", "rz", "rm", "rp"});
    if (!from.is_float()) {  // a long double holds any integer, so there is one rounding
        auto exact = [=](u64 a) {
            return from.family == Type::SIGNED ? (long double)(s64)a : (long double)a;
        };
        Lanewise function = to.bits == 32 ? EACH(u64, (float)exact(from.extend(a)))
                                          : EACH(u64, (double)exact(from.extend(a)));
        return to.is_half() ? then(function, from_double(to)) : rounding(mode, function);
    }
    bool ftz = in.take("ftz");
    Lanewise function = ftz && from.bits == 32 ? then(flush(from), to_double(from)) : to_double(from);
    int whole = in.take_one_of({"rni", "rzi", "rmi", "rpi"});
    if (whole >= 0) function = then(function, rounding(whole, EACH(double, nearbyint(a))));
    if (!to.is_float()) return in.take("sat"), then(function, EACH(double, to_integer(to, from, a)));
    function = then(clamped<double>(in, function), rounding(mode, from_double(to)));
    return ftz && to.bits == 32 ? then(function, flush(to)) : function;
}

// A pair takes its high half from the first source.
static void cvt(Instruction &in) {
    Type to = in.take_type(), from = in.take_type();
    if (from.count > 1) in.refuse("its type");
    if (to.family == Type::BF16 && from.bits == 32 && from.is_float() && in.modifiers.size() == 1 &&
        in.take("rn")) {
        in.compute(in[0], EACH(float, pack_bf16x2(b, a)), in[1], in[to.count]);  // the common case, quickly
        return;
    }
    Lanewise function = conversion(in, to, from);
    if (to.count == 2) function = on_each(function, BITS((b & 0xFFFF) | a << 16));
    in.compute(in[0], function, in[1], in[2]);
}

void decode_arithmetic(Instruction &in) {
    static const Decoders SPECIAL = {{"bfi", bfi}, {"setp", setp}, {"set", set}, {"mov", mov}, {"cvt", cvt}};
    if (SPECIAL.count(in.name)) return SPECIAL.at(in.name)(in);
    Type type = in.take_type();
    bool carry_in = in.name == "addc" || in.name == "subc" || in.name == "madc", carry_out = in.take("cc");
    if (carry_in || carry_out) return with_carry(in, type, carry_in, carry_out);
    in.compute(in[0], operation(in, in.name, type), in[1], in[2], in[3]);
}

}  // namespace sim
