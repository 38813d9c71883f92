#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "trainer/kernels/matrix.h"

// The operands of the kernels' test cases (cases.h), and the comparison of a back end's results with the reference's.
namespace ballast::doctor {

// The range from which an input's numbers are drawn, uniformly.
struct Range {
  float low = -1;
  float high = 1;
  bool is_whole = false;  // they are then rounded to whole numbers
};

// A number that replaces an element of one of a case's inputs, which are counted in the order of their making.
struct Poison {
  int input;
  float value;
};

// How far a result may differ from the reference's, as a share of the operand's largest number.
struct Tolerance {
  // A GPU's attention rounds its weights and partial gradients to the operands' type.
  static Tolerance of_gpu(NumberType type);

  double usual = 2e-6;
  double attention = usual;
};

// Makes a case's operands, the same each time, and keeps them for comparison. Every operand has unused memory around
// it, and between its rows if it is strided, so a stray write shows as a difference.
class Operands {
 public:
  Operands(NumberType type, bool strided, std::optional<Poison> poison = {})
      : type_(type), strided_(strided), poison_(poison) {}

  NumberType type() const { return type_; }  // of the operands whose type is free
  int input_count() const { return inputs_; }

  Matrix input(int64_t rows, int64_t columns, Range range = {}) { return input(type_, rows, columns, range); }
  Matrix input(NumberType type, int64_t rows, int64_t columns, Range range = {});
  Matrix output(int64_t rows, int64_t columns) { return output(type_, rows, columns); }
  Matrix output(NumberType type, int64_t rows, int64_t columns);  // full of NaN
  Matrix dense_output(int64_t rows, int64_t columns);
  std::span<float> floats(int64_t count, Range range = {});
  std::span<double> totals(int64_t count);
  std::span<uint8_t> codes(int64_t count);
  std::span<int32_t> indices(int64_t count, int32_t low, int32_t end);
  Bytes bytes(int64_t count);
  Bytes workspace(int64_t count);  // which isn't compared

  // Demands the reference's exact results. Without it, a result may be off by one step of a half type, and by the
  // tolerance.
  void require_exact_values() { exact_ = true; }
  // In attention, and wherever else a mask or a clamp applies, a number that isn't finite may spoil more or fewer
  // results than in the reference, though not none: a weight of 0 times NaN is NaN, if it is computed at all.
  void mark_as_attention() { is_attention_ = true; }
  // The kernel reads a result that was rounded to a half type, where the reference computes it again in full. Any back
  // end may then be as far off as a GPU's attention.
  void allow_for_rounded_inputs() { has_rounded_inputs_ = type_ != NumberType::fp32; }

  // Describes the first difference, or is empty.
  std::string difference_in_values(const Operands& expected, Tolerance tolerance = {}) const;

  enum class Kind { numbers, totals, codes, bytes };
  struct Buffer {
    Kind kind;
    std::vector<std::byte> memory;
    Matrix matrix;  // if it holds numbers

    Bytes contents();
    std::vector<double> values() const;
  };

  const std::deque<Buffer>& buffers() const { return buffers_; }
  bool is_attention() const { return is_attention_; }

 private:
  Buffer& allocate(Kind kind, int64_t size);
  Matrix blank(NumberType type, int64_t rows, int64_t columns, bool strided);
  Matrix filled(Matrix matrix, Range range);
  float draw();

  NumberType type_;
  bool strided_;
  std::optional<Poison> poison_;
  std::deque<Buffer> buffers_;
  std::vector<std::byte> workspace_;
  uint64_t draws_ = 0;
  int inputs_ = 0;
  bool exact_ = false;
  bool is_attention_ = false;
  bool has_rounded_inputs_ = false;
};

void set(Matrix matrix, int64_t row, int64_t column, float value);

}  // namespace ballast::doctor
