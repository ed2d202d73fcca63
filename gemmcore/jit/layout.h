// What the assertions of gemmcore.jit.Struct need, in NVRTC and in clang, with no standard header.
#ifndef LAYOUT_OFFSET
#ifdef __CUDACC_RTC__
#define LAYOUT_OFFSET(member, ...) __INTADDR__(&((__VA_ARGS__*)0)->member)
#else
#pragma GCC diagnostic ignored "-Winvalid-offsetof"  // of a struct with members in its base too
#define LAYOUT_OFFSET(member, ...) __builtin_offsetof(__VA_ARGS__, member)
#endif

namespace layout {

enum Kind { kPointer, kBool, kSigned, kUnsigned, kFloat, kOther };

template <class T>
struct KindOf {
  static constexpr Kind value = kOther;
};
template <class T>
struct KindOf<const T> : KindOf<T> {};
#define LAYOUT_KIND(type, kind)         \
  struct KindOf<type> {                 \
    static constexpr Kind value = kind; \
  }
// clang-format off
template <class T> LAYOUT_KIND(T*, kPointer);
template <class T> LAYOUT_KIND(T* __restrict__, kPointer);
template <> LAYOUT_KIND(bool, kBool);
template <> LAYOUT_KIND(int, kSigned);
template <> LAYOUT_KIND(long, kSigned);
template <> LAYOUT_KIND(long long, kSigned);
template <> LAYOUT_KIND(unsigned, kUnsigned);
template <> LAYOUT_KIND(unsigned long, kUnsigned);
template <> LAYOUT_KIND(unsigned long long, kUnsigned);
template <> LAYOUT_KIND(float, kFloat);
template <> LAYOUT_KIND(double, kFloat);
// clang-format on

// An enum counts as an integer of either sign.
template <class T>
constexpr bool is(Kind kind) {
  return __is_enum(T) ? kind == kSigned || kind == kUnsigned : kind == KindOf<T>::value;
}

template <class Array>
struct Element;
template <class T, decltype(sizeof 0) kLength>
struct Element<T[kLength]> {
  using Type = T;
};

}  // namespace layout
#endif
