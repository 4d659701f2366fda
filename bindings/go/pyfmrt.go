// Package pyfmrt scores pyfmrt's models through libpyfmrt, which pkg-config must be able to find.
//
// Any number of goroutines may share a Model and its Candidates.
package pyfmrt

/*
#cgo pkg-config: pyfmrt
#include <pyfmrt.h>
#include <stdlib.h>

// Go may not pass memory that holds pointers. So a text comes as its offset plus 1, and gets its address here.
static const pyfmrt_value *placed(void *memory, size_t count, const char *texts) {
	pyfmrt_value *values = memory;
	for (size_t i = 0; i < count; i++)
		if (values[i].text) values[i].text = texts + ((uintptr_t)values[i].text - 1);
	return values;
}

static int score(pyfmrt_model *model, void *row, size_t count, const char *texts, double *out, pyfmrt_error *error) {
	return pyfmrt_score(model, placed(row, count, texts), count, out, error);
}

static int prepare(pyfmrt_model *model, void *values, const char *texts, const size_t *starts, size_t count,
		pyfmrt_candidates **out, pyfmrt_error *error) {
	return pyfmrt_prepare(model, placed(values, starts[count], texts), starts, count, out, error);
}

static int auction(pyfmrt_model *model, void *context, size_t count, const char *texts, pyfmrt_candidates *candidates,
		const size_t *select, size_t selected, double *out, pyfmrt_error *error) {
	return pyfmrt_score_candidates(model, placed(context, count, texts), count, candidates, select, selected, out, error);
}
*/
import "C"

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"sync"
	"unsafe"
)

// Every error wraps one of these, for errors.Is.
var (
	ErrBadArgument = errors.New("pyfmrt: bad argument")
	ErrBadValue    = errors.New("pyfmrt: bad value")
	ErrBadFile     = errors.New("pyfmrt: bad file")
	ErrCannotRead  = errors.New("pyfmrt: cannot read")
	ErrNoMemory    = errors.New("pyfmrt: no memory")
)

func failure(code C.int, cause *C.pyfmrt_error) error {
	kind := ErrBadArgument
	switch code {
	case C.PYFMRT_OK:
		return nil
	case C.PYFMRT_BAD_VALUE:
		kind = ErrBadValue
	case C.PYFMRT_BAD_FILE:
		kind = ErrBadFile
	case C.PYFMRT_CANNOT_READ:
		kind = ErrCannotRead
	case C.PYFMRT_NO_MEMORY:
		kind = ErrNoMemory
	}
	return fmt.Errorf("%w: %s", kind, C.GoString(&cause.message[0]))
}

// A Field stands for a name in one Model, also if the field arrives in a later version.
type Field int32

// A Value is one field's value in a row. Repeat the field for several tokens, or for the numbers of a vector.
type Value struct {
	field  Field
	weight float32
	isText bool
	text   string
	number float64
}

// Text is a value as it stands in a file. Empty text is a missing value.
func (f Field) Text(text string) Value { return Value{field: f, weight: 1, isText: true, text: text} }

// Number is a numeric value. NaN is a missing value.
func (f Field) Number(number float64) Value { return Value{field: f, weight: 1, number: number} }

// Weighted is the same value with another weight than 1.
func (v Value) Weighted(weight float32) Value {
	v.weight = weight
	return v
}

// Numbered is field:id:value in a row of libffm, libFM or xLearn. For id:value, the field is 0.
// A row is numbered throughout or not at all. In an auction, numbered values join the context's, and hide none.
func Numbered(field int, id uint64, value float32) Value {
	handle := Field(-1) // which no call accepts
	if 0 <= field && field < math.MaxInt32 {
		handle = Field(-2 - field) // PYFMRT_NUMBERED
	}
	if id >= 1<<53 {
		return handle.Text(strconv.FormatUint(id, 10)).Weighted(value)
	}
	return handle.Number(float64(id)).Weighted(value)
}

// packedValue is laid out as pyfmrt_value.
type packedValue struct {
	field  Field
	weight float32
	text   uintptr
	size   uintptr
	number float64
}

// A call holds what C reads and writes. Calls are pooled, so that scoring makes no garbage.
type call struct {
	values []packedValue
	texts  []byte
	result *result
}

type result struct {
	score C.double
	cause C.pyfmrt_error
}

var calls = sync.Pool{New: func() any { return &call{texts: make([]byte, 0, 1024), result: new(result)} }}

func newCall(rows ...[]Value) *call {
	c := calls.Get().(*call)
	values, texts := c.values[:0], c.texts[:0]
	for _, row := range rows {
		for i := range row {
			v := &row[i]
			packed := packedValue{field: v.field, weight: v.weight, number: v.number}
			if v.isText {
				packed.text, packed.size = uintptr(len(texts))+1, uintptr(len(v.text))
				texts = append(texts, v.text...)
			}
			values = append(values, packed)
		}
	}
	c.values, c.texts = values, texts
	return c
}

func (c *call) memory() (unsafe.Pointer, *C.char) {
	return unsafe.Pointer(unsafe.SliceData(c.values)), (*C.char)(unsafe.Pointer(unsafe.SliceData(c.texts)))
}

// A Model is a model file, or a feed of versions.
type Model struct {
	closing sync.RWMutex // only Close writes
	handle  *C.pyfmrt_model
}

// Open reads a model file, or the newest sound version in a feed's folder.
func Open(fileOrFeed string) (*Model, error) {
	if strings.ContainsRune(fileOrFeed, 0) {
		return nil, fmt.Errorf("%w: the path holds a NUL", ErrBadArgument)
	}
	path := C.CString(fileOrFeed)
	defer C.free(unsafe.Pointer(path))
	var handle *C.pyfmrt_model
	var cause C.pyfmrt_error
	if err := failure(C.pyfmrt_open(path, &handle, &cause), &cause); err != nil {
		return nil, err
	}
	return &Model{handle: handle}, nil
}

// Refresh moves to the newest version while others score. It returns the version that serves, also with an error.
func (m *Model) Refresh() (uint64, error) {
	m.closing.RLock()
	defer m.closing.RUnlock()
	var version C.uint64_t
	var cause C.pyfmrt_error
	err := failure(C.pyfmrt_refresh(m.handle, &version, &cause), &cause)
	return uint64(version), err
}

// Field looks a name up. Do so once, and not for each row. Scoring refuses the Field of an invalid name.
func (m *Model) Field(name string) Field {
	if strings.ContainsRune(name, 0) {
		return -1
	}
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	m.closing.RLock()
	defer m.closing.RUnlock()
	return Field(C.pyfmrt_field(m.handle, text))
}

// Score returns the row's click probability, or its regression value.
func (m *Model) Score(row []Value) (float64, error) {
	c := newCall(row)
	defer calls.Put(c)
	values, texts := c.memory()
	m.closing.RLock()
	defer m.closing.RUnlock()
	if code := C.score(m.handle, values, C.size_t(len(row)), texts, &c.result.score, &c.result.cause); code != 0 {
		return 0, failure(code, &c.result.cause)
	}
	return float64(c.result.score), nil
}

// Candidates are rows that are prepared for auctions. They stay right through every later version of their Model.
type Candidates struct {
	closing sync.RWMutex
	handle  *C.pyfmrt_candidates
	model   *Model
	count   int
}

// Prepare encodes the candidates. The caller must close the result.
func (m *Model) Prepare(rows [][]Value) (*Candidates, error) {
	starts := make([]C.size_t, len(rows)+1)
	for i, row := range rows {
		starts[i+1] = starts[i] + C.size_t(len(row))
	}
	c := newCall(rows...)
	defer calls.Put(c)
	values, texts := c.memory()
	m.closing.RLock()
	defer m.closing.RUnlock()
	var handle *C.pyfmrt_candidates
	if code := C.prepare(m.handle, values, texts, &starts[0], C.size_t(len(rows)), &handle, &c.result.cause); code != 0 {
		return nil, failure(code, &c.result.cause)
	}
	return &Candidates{handle: handle, model: m, count: len(rows)}, nil
}

// Score returns every candidate's score in this context. A field that a candidate names hides the context's value.
func (a *Candidates) Score(context []Value) ([]float64, error) { return a.score(context, nil, a.count) }

// ScoreSelected returns the scores of the candidates at these indices.
func (a *Candidates) ScoreSelected(context []Value, indices []int) ([]float64, error) {
	if len(indices) == 0 {
		return a.score(context, new(C.size_t), 0) // NULL would select all
	}
	return a.score(context, (*C.size_t)(unsafe.Pointer(&indices[0])), len(indices))
}

func (a *Candidates) score(context []Value, indices *C.size_t, count int) ([]float64, error) {
	scores := make([]float64, count)
	out := (*C.double)(unsafe.SliceData(scores))
	c := newCall(context)
	defer calls.Put(c)
	values, texts := c.memory()
	a.closing.RLock()
	defer a.closing.RUnlock()
	a.model.closing.RLock()
	defer a.model.closing.RUnlock()
	cause := &c.result.cause
	code := C.auction(a.model.handle, values, C.size_t(len(context)), texts, a.handle, indices, C.size_t(count), out, cause)
	if code != 0 {
		return nil, failure(code, cause)
	}
	return scores, nil
}

// Close waits for the calls under way, and frees the candidates. Later calls return ErrBadArgument.
func (a *Candidates) Close() error {
	a.closing.Lock()
	defer a.closing.Unlock()
	C.pyfmrt_free_candidates(a.handle)
	a.handle = nil
	return nil
}

// Close waits for the calls under way, and frees the model. Later calls return ErrBadArgument.
func (m *Model) Close() error {
	m.closing.Lock()
	defer m.closing.Unlock()
	C.pyfmrt_close(m.handle)
	m.handle = nil
	return nil
}
